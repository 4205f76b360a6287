from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import normalize

from acclimate import FeedbackError
from acclimate.bank import Bank
from acclimate.bank.suggestions import suggest_rows
from tests.helpers import answer, encoded, new_stream


def frames_of(image, count):
    noise = 0.005 * torch.randn(count, 64, generator=torch.Generator().manual_seed(0))
    frames = image.select([0] * count)
    features = normalize(frames.generic_features + noise)
    return replace(frames, ids=[f"frame/{at}" for at in range(count)], generic_features=features)


@given(
    batches=st.lists(st.lists(st.integers(0, 59), min_size=1, max_size=5), max_size=30),
    capacity=st.integers(20, 30),
)
def test_rows_hold_their_own_image_and_labels_are_never_evicted(batches, capacity):
    images, bank, labelled = encoded(60), Bank(capacity), set()
    for positions in batches:
        batch = images.select(positions)
        rows = bank.add(batch)
        assert [bank.ids[row] for row in rows] == batch.ids
        assert labelled <= set(bank.ids)
        assert len(set(bank.ids)) == len(bank) <= capacity
        stored = images.select([images.ids.index(id_) for id_ in bank.ids])
        assert torch.equal(bank.generic_features, stored.generic_features)
        if len(labelled) < capacity // 2:
            labelled.add(batch.ids[0])
            bank.set_labels({batch.ids[0]: 0})


def test_reliable_rows_of_every_class_outlast_ten_banks():
    stream, clean, shifted = new_stream(capacity=100), encoded(200), encoded(1000, seed=1)
    # The source is sure of all of these, and surest of class 0.
    certainty = torch.tensor([9.0, 4, 4, 4, 4]).diag()[torch.arange(200) % 5]
    answer(stream, replace(clean, logits=certainty), 20)
    answer(stream, replace(shifted, logits=shifted.logits / 3), 20)
    assert set(shifted.ids[-50:]) <= set(stream.bank.ids)
    remembered = [at % 5 for at, id_ in enumerate(clean.ids) if id_ in stream.bank.ids]
    assert torch.tensor(remembered).bincount(minlength=5).min() >= 8


def test_a_frozen_camera_does_not_take_over_the_bank():
    stream, varied = new_stream(capacity=200), encoded(200)
    answer(stream, varied, 20)
    frames = frames_of(encoded(1, seed=1), 2000)
    answer(stream, frames, 10)
    # A quarter of the bank, one batch and the first frame.
    assert len(set(frames.ids) & set(stream.bank.ids)) <= 50 + 10 + 1
    assert set(frames.ids[-20:]) <= set(stream.bank.ids)


def test_frames_that_came_first_are_recognised_later():
    stream = new_stream(shortcut=None)
    answer(stream, frames_of(encoded(1, seed=1), 300), 10)
    answer(stream, encoded(100), 10)
    assert stream.bank.is_near_duplicate.tolist() == [False] + [True] * 299 + [False] * 100


def test_too_many_labels_are_refused_whole():
    stream, images = new_stream(capacity=20), encoded(20)
    answer(stream, images)
    with pytest.raises(FeedbackError, match="at most 10 labels"):
        stream.bank.set_labels(dict.fromkeys(images.ids[:11], 0))
    assert (stream.bank.label == -1).all()


def test_suggestions_cover_the_clusters_that_have_no_label():
    stream, images = new_stream("source"), encoded(300)
    answer(stream, images)
    stream.bank.set_labels({images.ids[0]: 0, images.ids[1]: 1})
    assert sorted(row % 5 for row in suggest_rows(stream.bank, 3)) == [2, 3, 4]


def test_an_old_image_posted_again_stays_long_enough_to_be_labelled():
    stream, images = new_stream("source", capacity=100), encoded(130)
    images.logits[:10] = 0
    answer(stream, images.select(range(100)), 10)
    answer(stream, images.select(range(10)))
    answer(stream, images.select(range(100, 110)))
    assert set(images.ids[:10]) <= set(stream.bank.ids)


def test_running_out_of_memory_leaves_the_bank_whole(monkeypatch):
    bank = Bank(64)
    bank.add(encoded(2))
    monkeypatch.setattr(torch.Tensor, "new_zeros", Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(torch.OutOfMemoryError):
        bank.add(encoded(9, seed=1))
    assert len(bank) == len(bank.logits) == 2
