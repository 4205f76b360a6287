"""Each learner's equations, and the contract that all of them keep."""

import math

import pytest
import timm
import torch
from torch.nn.functional import normalize

import acclimate
from acclimate import options
from acclimate.imaging.augment import Augmentation
from acclimate.learners import Batch, pstarc, roid
from acclimate.learners.pseudo_source import PseudoSource, generation_loss
from acclimate.learners.trainer import Trainer
from benchmarks.harness import load_model
from tests.helpers import (
    DEVICES,
    TOY_PREPROCESSING,
    create_toy_learner,
    encoded,
    picture,
    pictures,
    toy_module,
    with_crops,
)

CPU = torch.device("cpu")


def random_probabilities(*shape, seed=0):
    return (2 * torch.randn(shape, generator=torch.Generator().manual_seed(seed))).softmax(-1)


def batch(rate=0.1, opinion=None):
    crops = torch.stack(with_crops(encoded(16)).crops)
    return Batch(crops, torch.Generator().manual_seed(0), rate, opinion)


def test_the_three_losses_are_their_equations():
    p, strong = random_probabilities(6, 4), random_probabilities(6, 4, seed=1)
    positives = random_probabilities(6, 5, 4, seed=2)
    samples = range(6)
    assert pstarc.consistency(p, strong) == pytest.approx(
        sum(-p[i] @ strong[i] for i in samples) / 6
    )
    assert pstarc.attraction(p, positives.sum(1)) == pytest.approx(
        sum(-p[i] @ plus for i in samples for plus in positives[i]) / 6
    )
    assert pstarc.dispersion(p) == pytest.approx(
        sum(p[i] @ p[j] for i in samples for j in samples if i != j) / 6
    )


def test_the_pseudo_source_loss_is_its_equation():
    p = random_probabilities(6, 4)
    entropy = -sum(x * math.log(x) for x in p.flatten().tolist()) / 6
    diversity = sum(x * math.log(x) for x in p.mean(0).tolist())
    assert generation_loss(p.log()) == pytest.approx(0.5 * entropy + 10 * diversity, rel=1e-5)


@pytest.mark.parametrize("classes", [2, 7, 1000])
def test_every_class_gets_pseudo_source_features_though_the_head_is_biased(classes):
    generator = torch.Generator().manual_seed(0)
    weights = 0.2 * torch.randn(96, classes, generator=generator)
    bias = torch.zeros(classes).index_fill(0, torch.tensor(1), -14)
    with torch.no_grad():
        bank = PseudoSource.generate(lambda features: features @ weights + bias, 96, classes, CPU)
    assert len(bank.features) >= 20 * classes
    assert bank.scores.argmax(1).bincount(minlength=classes).min() >= 6


def test_positives_are_ranks_two_to_six_of_the_own_class():
    features = normalize(torch.randn(60, 8, generator=torch.Generator().manual_seed(0)))
    bank = PseudoSource(features, random_probabilities(60, 3), torch.arange(60) % 3)
    queries, classes = features[:4] + 0.1, torch.tensor([2, 0, 2, 1])
    for query, own, found in zip(
        queries, classes, bank.find_positives(queries, classes), strict=True
    ):
        ranked = sorted(range(own, 60, 3), key=lambda row: -features[row] @ query)
        torch.testing.assert_close(found, bank.scores[ranked[1:6]].sum(0))


def test_a_doubtful_sample_is_its_own_positive():
    p = torch.tensor([[0.96, 0.01, 0.01, 0.01, 0.01], [0.3, 0.2, 0.2, 0.2, 0.1]])
    sure, doubtful = create_toy_learner("pstarc").find_positives(p, torch.ones(2, 24))
    assert doubtful.equal(5 * p[1])
    assert (sure.argmax(), float(sure.sum())) == (0, pytest.approx(5, abs=0.01))
    assert not sure.allclose(5 * p[0])


@torch.no_grad()
def test_pstarc_trains_the_backbone_alone_and_answers_after_the_step():
    learner = create_toy_learner("pstarc")
    model = learner.trainer.network.model
    first, head = model[1].weight.clone(), model[4].weight.clone()
    logits, _ = learner.step(batch())
    assert (model[1].weight.equal(first), model[4].weight.equal(head)) == (False, True)
    assert logits.equal(learner.infer(batch().crops)[0])


@torch.no_grad()
@pytest.mark.parametrize("scale", [1, 100])
def test_a_step_of_pstarc_moves_weights_of_any_size_by_the_same_share(scale):
    learner = create_toy_learner("pstarc")
    before = learner.trainer.network.model[1].weight.mul_(scale).clone()
    learner.step(batch(rate=0.01))
    moved = learner.trainer.network.model[1].weight - before
    assert moved.norm() / before.norm() == pytest.approx(1.9 * 0.01, rel=1e-3)


@torch.no_grad()
def test_pstarc_learns_the_guards_opinion():
    wanted, right = torch.arange(16) % 5, []
    for opinion in (None, torch.eye(5)[wanted]):
        learner = create_toy_learner("pstarc")
        logits = [learner.step(batch(0.02, opinion))[0] for _ in range(30)][-1]
        right.append((logits.argmax(1) == wanted).sum())
    assert right[1] >= right[0] + 4


@torch.no_grad()
def test_pstarc_answers_with_the_statistics_of_the_plain_views():
    learner, crops = create_toy_learner("pstarc"), batch().crops
    learner.step(batch())
    inputs = toy_module()[:2](TOY_PREPROCESSING.normaliser()(crops))
    torch.testing.assert_close(learner.trainer.network.model[2].running_mean, inputs.mean(0))


@torch.no_grad()
def test_bn_and_tent_answer_with_the_batch_statistics_and_tent_descends_the_entropy():
    reference = toy_module().train()
    with torch.enable_grad():
        expected = reference(TOY_PREPROCESSING.normaliser()(batch().crops))
        torch.distributions.Categorical(logits=expected).entropy().mean().backward()
    for name in ("bn", "tent"):
        learner = create_toy_learner(name)
        torch.testing.assert_close(learner.step(batch())[0], expected)
    model = learner.trainer.network.model
    # Nesterov's first step is 1.9 gradients long.
    torch.testing.assert_close(model[2].weight, 1 - 0.1 * 1.9 * reference[2].weight.grad)
    assert model[1].weight.equal(reference[1].weight)


def test_roid_weighs_and_corrects_as_its_paper_says():
    p = torch.tensor([[0.9, 0.05, 0.05], [0.4, 0.3, 0.3], [0.02, 0.96, 0.02], [0.1, 0.2, 0.7]])
    weights = roid.weigh_samples(p, tendency=torch.tensor([0.8, 0.1, 0.1]))
    assert weights[:3].tolist() == pytest.approx([0, 0, math.exp(3)])
    assert 1 < weights[3] < weights[2]
    assert roid.soft_likelihood_ratio(p)[1] == pytest.approx(
        -sum(x * math.log(x / (1 - x)) for x in (0.4, 0.3, 0.3)), abs=1e-3
    )
    prior = p.mean(0) + (1 / 3) / p.mean(0).max()
    logits = p.log() + 3
    torch.testing.assert_close(roid.correct_prior(logits), 3 * logits * normalize(prior, 1, 0))


@torch.no_grad()
def test_roid_is_pulled_one_per_cent_towards_the_source():
    learner = create_toy_learner("roid")
    learner.trainer.network.model[2].weight.fill_(2)
    learner.step(batch(rate=1e-12))
    assert learner.trainer.network.model[2].weight.tolist() == pytest.approx([1.99] * 24)


def test_strong_views_follow_the_generator_and_some_are_grey():
    crops = torch.stack([acclimate.Preprocessing(size=32).crop(picture())] * 200)
    views, again = (Augmentation()(crops, torch.Generator().manual_seed(1)) for _ in range(2))
    assert views.equal(again)
    assert len(views.unique(dim=0)) == 200
    grey = (views.amax(1) - views.amin(1)).flatten(1).amax(1) <= 2
    assert 25 < grey.sum() < 55


@pytest.mark.parametrize(
    "name",
    [
        *("test_resnet", "test_vit", "test_convnext", "test_efficientnet", "test_nfnet"),
        *("levit_128s", "deit_tiny_distilled_patch16_224", "dla46_c", "mobilenetv3_small_050"),
    ],
)
@torch.no_grad()
def test_the_head_of_any_timm_family_is_found(name):
    source = load_model(timm.create_model(name, num_classes=2))
    trainer = Trainer(source, CPU, bf16=False)
    logits, features = trainer.run(
        torch.stack(list(map(source.preprocessing.crop, pictures(1, 2))))
    )
    assert trainer.classify(features).shape == (2, 2)
    # A distilled model's two heads each have a token of their own.
    assert "distilled" in name or trainer.classify(features).allclose(logits, atol=1e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model", ["model", "generic"], ids=["BatchNorm", "LayerNorm"])
@pytest.mark.parametrize("learner", options.LEARNERS)
def test_a_learner_changes_its_own_stream_alone(tiny, learner, model, device):
    adapter = acclimate.Adapter(
        tiny[model], generic=tiny["model"], method="source", device=device, precision="fp32"
    )
    settings = {"learner": learner, "guard": False, "step_images": 8, "learning_rate": 0.01}
    if (learner, model) == ("bn", "generic"):
        with pytest.raises(acclimate.SettingError, match="no BatchNorm"):
            adapter.configure("a", **settings)
        assert adapter.streams() == []
        return
    images = pictures(*range(20))
    frozen = adapter.predict(images, stream="plain")
    adapter.configure("a", **settings)
    learned = adapter.predict(images, stream="a")
    assert (adapter.describe("a").steps, adapter.describe("a").learner_in_use) == (2, True)
    assert [each.source for each in learned] == [each.source for each in frozen]
    assert learned != frozen
    assert adapter.predict(images, stream="another") == frozen

    adapter.configure("a", learner="none")
    assert adapter.predict(images, stream="a") == frozen
    adapter.forget("a")
    adapter.configure("a", **settings)
    assert device == "cuda" or adapter.predict(images, stream="a") == learned


def test_in_bf16_the_answer_comes_from_the_weights_after_the_step(tiny):
    settings = {"learner": "pstarc", "guard": False, "step_images": 4, "learning_rate": 0.1}
    adapter = acclimate.Adapter(**tiny, **settings, method="source", precision="bf16")
    stepped = adapter.predict(pictures(1, 2, 3, 4))
    assert adapter.describe().steps == 1
    assert adapter.predict(pictures(1, 2, 3, 4)) == stepped
