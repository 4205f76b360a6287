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
from acclimate.streams.journal import Journal
from acclimate.types import StreamKey
from acclimate_service.storage.opening import open_store
from tests.helpers import answer, encoded, new_stream, with_crops

SAMPLE = Path(__file__).parent / "stored" / "format-1"


def restore(parts, **defaults):
    return Journal.restore(new_stream(**defaults), parts, torch.device("cpu"), {})


def apply(parts, changes):
    return {name: content for name, content in (parts | changes).items() if content is not None}


ACTIONS = st.one_of(
    st.tuples(st.just("images"), st.sampled_from([8, 40, 96])),
    st.tuples(st.just("label"), st.integers(0, 4)),
    st.tuples(st.just("method"), st.sampled_from(list(options.METHODS))),
    st.tuples(st.just("learner"), st.sampled_from(["none", *options.LEARNERS])),
    st.tuples(st.just("store"), st.booleans()),
    st.tuples(st.just("failed write"), st.booleans()),
    st.tuples(st.just("undone change"), st.sampled_from(["none", "bn"])),
    st.tuples(st.just("restart"), st.none()),
)


@settings(max_examples=60)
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
            parts = apply(parts, journal.collect(bulk=bool(value), final=action == "restart"))
            journal = restore(parts) if action == "restart" else journal
        elif action == "failed write":
            journal.mark_unsaved(journal.collect(bulk=value))
        elif action == "undone change":
            before = (stream := journal.stream).state_dict()
            stream.configure({"learner": value, "method": "lame"})
            stream.set_labels(dict.fromkeys(stream.bank.ids[:3], 1))
            journal.mark_unsaved(journal.collect(bulk=False))
            stream.load_state_dict(before)
        for stream in streams:
            if action == "label" and stream.bank:
                stream.set_labels({stream.bank.ids[-1]: value})
            elif action == "method":
                stream.configure({"method": value})
            elif action == "learner":
                # Whole steps only: images that are still being gathered are not stored.
                stream.configure({"learner": value, "guard": False, "step_images": 8})
    assert journal.stream.describe() == steady.describe()
    parts = apply(parts, journal.collect(bulk=True, final=True))
    assert parts.keys() == Journal(steady).collect(bulk=True, final=True).keys()


def test_only_new_rows_are_written():
    journal = Journal(stream := new_stream())
    answer(stream, encoded(300))
    journal.collect(bulk=True)
    answer(stream, encoded(2, seed=1))
    assert set(journal.collect(bulk=True)) == {"head", "answers/open", "row/300", "row/301"}


@torch.no_grad()
def test_a_crash_after_the_server_changed_learner_leaves_both_learners_weights():
    settings = {"guard": False, "step_images": 8}
    journal = Journal(new_stream(learner="tent", **settings))
    answer(journal.stream, with_crops(encoded(24)))
    journal = restore(parts := journal.collect(bulk=True), learner="pstarc", **settings)
    answer(journal.stream, with_crops(encoded(16, seed=1)))
    parts = apply(parts, journal.collect(bulk=False))
    steps = [restore(parts, learner=name).stream.describe().steps for name in ("tent", "pstarc")]
    assert steps == [3, 2]


def test_with_many_classes_writes_stay_in_proportion_to_the_new_rows():
    journal, images, written = Journal(stream := new_stream()), encoded(240), 0
    images = replace(images, logits=torch.nn.functional.pad(images.logits, (0, 19_995), value=-9))
    for start in range(0, 240, 8):
        answer(stream, images.select(range(start, start + 8)))
        written += sum(len(each) for each in journal.collect(bulk=True).values())
    assert stream.find_method("consensus").count_bytes() > 2 * 240 * 80_000
    assert written < 2.1 * 240 * 80_000


@torch.no_grad()
def test_fits_and_weights_that_lag_behind_the_bank_still_open():
    journal = Journal(stream := new_stream())
    stream.configure({"learner": "pstarc", "step_images": 20})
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
        # The options of the server that wrote it.
        defaults = vars(options.StreamSettings.pick(expected["stream"]))
        stream = restore(store.read(StreamKey("", "test"))[1], **defaults).stream
    assert vars(stream.describe()).items() >= expected["stream"].items()
    assert stream.bank.label[stream.bank.is_labelled].tolist() == expected["labels"]
    weights = stream.learning.learner.tensors()
    assert weights.pop("images") == expected["stream"]["steps"] * expected["stream"]["step_images"]
    assert {name: float(each.sum()) for name, each in weights.items()} == pytest.approx(
        expected["weights"], abs=1e-4
    )
    stream.configure({"learner": "none"})
    rows = torch.arange(len(stream.bank))
    assert stream.find_method("consensus").predict(rows).argmax(1).tolist() == expected["classes"]
