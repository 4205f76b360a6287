"""The default method's own logic, on synthetic clusters."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import normalize

from acclimate.methods.consensus.ridge import Ridge
from acclimate.methods.consensus.runs import Runs
from tests.helpers import answer, encoded, new_stream

TRUTH = torch.arange(600) % 5


def accuracy(answers, truth=TRUTH):
    return (answers.argmax(1) == truth).float().mean().item()


def biased():
    images = encoded(600)
    images.logits[:, 0] += 2.5
    return images


@pytest.mark.parametrize("batch_size", [1, 32])
def test_corrects_a_biased_source(batch_size):
    assert accuracy(biased().logits) < 0.5
    assert accuracy(answer(new_stream(), biased(), batch_size)) > 0.85


def test_a_single_class_keeps_the_sources_answers():
    images = encoded(1500).select(range(0, 1500, 5))
    torch.testing.assert_close(answer(new_stream(), images, 32), images.logits.softmax(1))


def test_features_that_say_nothing_do_no_harm():
    noise = normalize(torch.randn(600, 64, generator=torch.Generator().manual_seed(1)))
    images = replace(encoded(600), generic_features=noise)
    assert accuracy(answer(new_stream(), images, 32)) >= accuracy(images.logits) - 0.01


def test_the_extractors_cosine_scale_and_width_do_not_matter():
    images = biased()
    padding = torch.ones(600, 1000) / 10
    squeezed = replace(
        images, generic_features=normalize(torch.cat([images.generic_features, padding], 1))
    )
    assert (squeezed.generic_features @ squeezed.generic_features.T).min() > 0.8
    plain = answer(new_stream(), images, 32).argmax(1)
    assert accuracy(answer(new_stream(), squeezed, 32), plain) > 0.98


def test_it_can_take_over_another_methods_bank():
    stream, images = new_stream("knn"), biased()
    answer(stream, images.select(range(500)))
    stream.configure({"method": "consensus"})
    assert accuracy(answer(stream, images.select(range(500, 600)), 1), TRUTH[500:]) > 0.95


def test_new_rows_join_a_fit_exactly():
    features, targets = encoded(120).generic_features, encoded(120).logits
    ridge, old = Ridge.prepare(features[:100], 6.0)
    weights, intercept = ridge.solve(old, targets[:100])
    inputs = ridge.embed(features)
    fitted = inputs[90:] @ weights + intercept
    joined = fitted + ridge.gain(inputs[90:], torch.arange(90, 120) >= 100) @ (
        targets[90:] - fitted
    )

    gram = torch.linalg.inv(ridge.inverse) + inputs[100:].T @ inputs[100:]
    refitted = inputs[90:] @ torch.linalg.solve(gram, inputs.T @ (targets - intercept)) + intercept
    torch.testing.assert_close(joined, refitted, atol=1e-3, rtol=0)


def test_runs_are_found_only_where_they_are():
    shuffled = TRUTH[torch.randperm(600, generator=torch.Generator().manual_seed(0))]
    assert Runs.find(shuffled) is None
    assert Runs.find(TRUTH.sort().values).repeats > 0.9


def test_neighbours_are_of_the_answered_class():
    images = biased()
    neighbours = new_stream().answer(images, explain=True).neighbours
    votes = [
        images.ids.index(each.id) % 5 == at % 5 for at in range(600) for each in neighbours[at]
    ]
    assert sum(votes) / len(votes) > 0.8


def test_labels_rename_a_cluster_until_they_are_withdrawn():
    # The source has classes 0 and 1 the wrong way round, which no unlabelled image can reveal.
    images, stream = encoded(600), new_stream()
    images.logits[:, :2] = images.logits[:, [1, 0]]
    answer(stream, images.select(range(400)), 32)
    later, truth = images.select(range(400, 600)), TRUTH[400:]
    assert accuracy(answer(stream, later), truth) < 0.65
    stream.bank.set_labels({images.ids[at]: at % 5 for at in range(20)})
    assert accuracy(answer(stream, later), truth) > 0.9
    stream.bank.set_labels(dict.fromkeys(images.ids[:20]))
    assert accuracy(answer(stream, later), truth) < 0.65


def test_one_label_corrects_a_look_alike_in_a_new_stream():
    images, stream = encoded(1), new_stream()
    images.logits[0] = torch.tensor([6.0, 0, 0, 0, 0])
    answer(stream, images)
    stream.bank.set_labels({images.ids[0]: 3})
    twin = replace(images, ids=["twin"], generic_features=normalize(images.generic_features + 0.03))
    assert answer(stream, twin).argmax() == 3


@pytest.mark.parametrize("seen", [4, 150])
def test_labels_of_one_class_do_not_spread_to_the_others(seen):
    images, stream = encoded(800), new_stream()
    images.logits[:] = 3 * torch.eye(5)[torch.arange(800) % 5]
    answer(stream, images.select(range(0, 5 * seen, 5)), 32)
    stream.bank.set_labels(dict.fromkeys(stream.bank.ids[-20:], 0))
    assert answer(stream, images.select(range(796, 800)), 1).argmax(1).tolist() == [1, 2, 3, 4]
