"""One contract for every method, and the papers' methods against their equations."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from acclimate.options import METHODS
from tests.helpers import DEVICES, answer, encoded, new_stream


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", METHODS)
@given(
    sizes=st.lists(st.integers(1, 40), min_size=1, max_size=5),
    capacity=st.integers(1, 60),
    classes=st.sampled_from([2, 5, 100]),
)
def test_answers_are_distributions_and_the_bank_is_bounded(
    method, device, sizes, capacity, classes
):
    stream = new_stream(method, capacity)
    for seed, size in enumerate(sizes):
        answers = answer(stream, encoded(size, seed % 3, classes, device))
        assert answers.shape == (size, classes)
        assert (answers >= 0).all()
        torch.testing.assert_close(answers.sum(1).cpu(), torch.ones(size))
        assert len(stream.bank) <= capacity
    assert stream.bank.generic_features.device.type == device


@pytest.mark.parametrize("method", METHODS)
def test_a_lone_image_keeps_the_sources_class(method):
    for seed in range(10):
        batch = encoded(1, seed)
        assert answer(new_stream(method), batch).argmax() == batch.logits.argmax()


@pytest.mark.parametrize("method", METHODS)
def test_a_nan_feature_is_never_stored(method):
    batch, stream = encoded(30), new_stream(method)
    batch.generic_features[3, 0] = torch.nan
    answers = answer(stream, batch)
    assert len(stream.bank) == 29
    assert answers.isfinite().all()
    torch.testing.assert_close(answers[3], batch.logits[3].softmax(0))


def nearest(features, query, count):
    cosines = (features.float() @ features[query].float()).tolist()
    return sorted(range(len(features)), key=lambda row: -cosines[row])[:count]


def robust_voters(bank, query, k=10, candidates=100):
    by_source = nearest(bank.source_features, query, candidates)
    shared = [row for row in nearest(bank.generic_features, query, candidates) if row in by_source]
    if len(shared) >= k:
        return shared[:k]
    return by_source[: min(k, len(bank)) - len(shared)] + shared


def plain_voters(bank, query):
    return nearest(bank.source_features, query, 10)


@pytest.mark.parametrize(
    ("method", "voters"), [("knn", plain_voters), ("robust-knn", robust_voters)]
)
@pytest.mark.parametrize("rows", [4, 60, 1500])
def test_vote_equals_a_plain_loop(method, voters, rows):
    stream, batch = new_stream(method, 4 * rows), encoded(rows, classes=3)
    # Unrelated spaces share few neighbours, so that the largest bank needs equation 5 too.
    batch.generic_features[:] = batch.generic_features[torch.arange(rows) * 7 // 3 % rows]
    batch.generic_features.add_(encoded(rows, 1).generic_features)
    answers = answer(stream, batch)
    repeats = 0
    for query in range(max(0, rows - 60), rows):
        chosen = voters(stream.bank, query)
        repeats += len(set(chosen)) < len(chosen)
        expected = sum(batch.logits[row].softmax(0) for row in chosen) / len(chosen)
        torch.testing.assert_close(answers[query], expected, atol=1e-3, rtol=0)
    assert bool(repeats) == (method == "robust-knn" and rows == 1500)


def test_lame_reaches_the_fixed_point_of_its_update():
    batch = encoded(32)
    answers = answer(new_stream("lame"), batch)
    features = batch.source_features.half()
    links = torch.zeros(32, 32)
    for row in range(32):
        for other in nearest(features, row, 6)[1:]:
            links[row, other] += 0.5
            links[other, row] += 0.5
    updated = batch.logits.softmax(1) * (links @ answers).exp()
    torch.testing.assert_close(answers, updated / updated.sum(1, keepdim=True), atol=1e-3, rtol=0)


@pytest.mark.parametrize("method", METHODS)
def test_explaining_names_stored_images_and_changes_no_answer(method):
    batch, stream = encoded(200), new_stream(method)
    explained = stream.answer(batch, explain=True)
    torch.testing.assert_close(explained.probabilities, answer(new_stream(method), batch))
    for neighbours in explained.neighbours:
        weights = [neighbour.weight for neighbour in neighbours]
        assert sum(weights) == pytest.approx(0 if method == "source" else 1, abs=1e-5)
        assert weights == sorted(weights, reverse=True)
        assert {neighbour.id for neighbour in neighbours} <= set(batch.ids)


@pytest.mark.parametrize("method", METHODS)
def test_a_retry_stores_nothing_and_gets_the_same_answers(method):
    stream = new_stream(method)
    answer(stream, encoded(300))
    first, again = (answer(stream, encoded(20, seed=1)) for _ in range(2))
    assert len(stream.bank) == 320
    torch.testing.assert_close(first, again)


@pytest.mark.parametrize("method", ["knn", "robust-knn", "consensus"])
def test_a_labelled_image_is_answered_with_its_label(method):
    stream, images = new_stream(method), encoded(300)
    answer(stream, images)
    stream.bank.set_labels({images.ids[0]: 3})
    assert answer(stream, images.select([0])).tolist() == [[0, 0, 0, 1, 0]]


def test_corrections_alone_do_not_turn_a_good_model_round():
    images, truth = encoded(640, classes=2), torch.arange(640) % 2
    # The extractor sees nothing of the class, as with a faint defect.
    noise = torch.randn(640, 64, generator=torch.Generator().manual_seed(0))
    images = replace(images, generic_features=torch.nn.functional.normalize(noise))
    stream, is_right = new_stream(), images.logits.argmax(1) == truth
    wrong = (answer(stream, images.select(range(320)), 32).argmax(1) != truth[:320]).nonzero()
    stream.set_labels({images.ids[at]: int(truth[at]) for at in wrong.flatten()})
    later = answer(stream, images.select(range(320, 640)), 32).argmax(1) == truth[320:]
    assert later.float().mean() > is_right[320:].float().mean() - 0.1
