"""A stream that is stored in parts, and restored, answers as if nothing had happened."""

import json
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from acclimate import StateError, options
from acclimate.learners.online import LearningSettings
from acclimate.options import StreamKey
from acclimate.streams.journal import Journal
from acclimate_service.storage.opening import open_store
from tests.helpers import answer, create_toy_learner, encoded, new_stream, with_crops

SAMPLE = Path(__file__).parent / "stored" / "format-1"


def restore(parts):
    def create_stream(name, method, capacity):
        return new_stream(method, capacity)

    return Journal.restore("test", parts, create_stream, create_toy_learner, torch.device("cpu"))


def apply(parts, changes):
    return {name: content for name, content in (parts | changes).items() if content is not None}


ACTIONS = st.one_of(
    st.tuples(st.just("images"), st.sampled_from([8, 40, 96])),
    st.tuples(st.just("label"), st.integers(0, 4)),
    st.tuples(st.just("method"), st.sampled_from(list(options.METHODS))),
    st.tuples(st.just("learner"), st.sampled_from(["none", *options.LEARNERS])),
    st.tuples(st.just("store"), st.booleans()),
    st.tuples(st.just("restart"), st.none()),
)


@settings(max_examples=25)
@given(st.lists(ACTIONS, min_size=4, max_size=14))
@torch.no_grad()
def test_restarts_change_no_answer(actions):
    steady, journal, parts = new_stream(capacity=160), Journal(new_stream(capacity=160)), {}
    for seed, (action, value) in enumerate([*actions, ("restart", None), ("images", 40)]):
        streams = steady, journal.stream
        if action == "images":
            images = with_crops(encoded(value, seed))
            torch.testing.assert_close(*(answer(stream, images) for stream in streams))
        elif action in ("store", "restart"):
            parts = apply(parts, journal.collect(bulk=value is not False))
            journal = restore(parts) if action == "restart" else journal
        for stream in streams:
            if action == "label" and stream.bank:
                stream.set_labels({stream.bank.ids[-1]: value})
            elif action == "method":
                stream.use_method(value)
            elif action == "learner":
                # Whole steps only: images that are still being gathered are not stored.
                chosen = LearningSettings(learner=value, guard=False, step_images=8)
                stream.use_learner(chosen, create_toy_learner)
    assert journal.stream.describe() == steady.describe()
    parts = apply(parts, journal.collect(bulk=True))
    assert parts.keys() == Journal(steady).collect(bulk=True).keys()


def test_only_new_rows_are_written():
    journal = Journal(stream := new_stream())
    answer(stream, encoded(300))
    journal.collect(bulk=True)
    answer(stream, encoded(2, seed=1))
    assert set(journal.collect(bulk=True)) == {"head", "row/300", "row/301"}


@torch.no_grad()
def test_fits_and_weights_that_lag_behind_the_bank_still_open():
    journal = Journal(stream := new_stream())
    stream.use_learner(LearningSettings(learner="pstarc", step_images=20), create_toy_learner)
    answer(stream, with_crops(encoded(100)))
    parts = journal.collect(bulk=True)
    answer(stream, with_crops(encoded(300, seed=1)))
    restored = restore(apply(parts, journal.collect(bulk=False))).stream
    assert (len(restored.bank), restored.describe().steps) == (400, 5)
    classes = answer(restored, with_crops(encoded(100, seed=2))).argmax(1)
    assert (classes == torch.arange(100) % 5).float().mean() > 0.9


@pytest.mark.parametrize("part", ["head", "row/3", "method/consensus"])
def test_damage_is_noticed(part):
    journal = Journal(new_stream())
    answer(journal.stream, encoded(70))
    parts = journal.collect(bulk=True)
    with pytest.raises(StateError, match="checksum"):
        restore(parts | {part: parts[part][:-1] + bytes([parts[part][-1] ^ 1])})


@torch.no_grad()
def test_the_sample_of_format_1_opens_whole(tmp_path):
    """Never write the sample again: it stands for what users have stored."""
    expected = json.loads((SAMPLE / "expected.json").read_text())
    with closing(open_store(str(shutil.copytree(SAMPLE, tmp_path / "state")))) as store:
        stream = restore(store.read(StreamKey("", "test"))[1]).stream
    assert vars(stream.describe()).items() >= expected["stream"].items()
    assert stream.bank.label[stream.bank.is_labelled].tolist() == expected["labels"]
    weights = stream.learning.learner.tensors()
    assert {name: float(each.sum()) for name, each in weights.items()} == pytest.approx(
        expected["weights"], abs=1e-4
    )
    stream.use_learner(replace(stream.settings, learner="none"), create_toy_learner)
    rows = torch.arange(len(stream.bank))
    assert stream.find_method("consensus").predict(rows).argmax(1).tolist() == expected["classes"]
