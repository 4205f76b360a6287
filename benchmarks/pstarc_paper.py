"""Runs pSTarC as its paper does, and then takes away one difference from a user's model at a time.

Pictures are 64 px, so that a stream can be long enough on a CPU.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import click
import timm
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize
from torch.nn.utils.parametrizations import weight_norm

from acclimate import Preprocessing
from acclimate.imaging.augment import Augmentation
from acclimate.learners.losses import entropy
from acclimate.learners.pseudo_source import POSITIVES, PseudoSource
from acclimate.learners.pstarc import attraction, consistency, dispersion
from benchmarks.features import FeatureCache, ImageSet, assets_option, cache_option
from benchmarks.scoring import score
from benchmarks.streams import CARTOON, PHOTO
from benchmarks.tables import format_table

_PREPROCESSING = Preprocessing(size=(64, 64), crop_pct=1.0)
_to_input = _PREPROCESSING.normaliser()
_strong = Augmentation()
_weak = Augmentation(smallest_area=0.75, jitter_share=0, grey_share=0, blur_share=0)
_CLASSES, _EPOCHS = 7, 5


@dataclass(frozen=True)
class Setting:
    weights: str = "resnet18.tv_in1k"
    has_bottleneck: bool = True
    has_weak_view: bool = True
    batch_size: int = 128
    passes: int = 4
    learning_rate: float = 5e-4
    losses: tuple[float, float, float] = (1, 1, 0.1)
    """The weights of consistency, attraction and dispersion."""
    has_real_features: bool = False
    is_tent: bool = False


def _list_settings() -> Iterator[tuple[str, Setting]]:
    yield "the paper's setting", (paper := Setting())
    yield "Tent", replace(paper, is_tent=True, learning_rate=2.5e-4)
    yield "no step, only BatchNorm's statistics", replace(paper, is_tent=True, learning_rate=0)
    yield "no consistency", replace(paper, losses=(0, 1, 0.1))
    yield "no attraction", replace(paper, losses=(1, 0, 0.1))
    yield "no dispersion", replace(paper, losses=(1, 1, 0))
    yield "real source features", replace(paper, has_real_features=True)
    for name, change in {
        "then no weak view": {"has_weak_view": False},
        "then a plain linear head": {"has_bottleneck": False},
        "then timm's a1 weights": {"weights": "resnet18.a1_in1k"},
        "then one pass, in batches of 64": {"passes": 1, "batch_size": 64},
        "then a dispersion weight of 1": {"losses": (1, 1, 1)},
    }.items():
        yield name, (paper := replace(paper, **change))  # type: ignore[arg-type]


@cache
def _read(features: FeatureCache, images: ImageSet) -> tuple[Tensor, Tensor]:
    truth = features.truth(images, "pacs_photo")
    crops = [_PREPROCESSING.crop(features.view(images, at)) for at in range(len(truth))]
    return torch.stack(crops).contiguous(memory_format=torch.channels_last), truth


@cache
def _train(features: FeatureCache, weights: str, has_bottleneck: bool) -> nn.Sequential:
    """A body and a head, trained on photos as SHOT trains its sources."""
    torch.manual_seed(0)
    backbone = timm.create_model(weights, pretrained=True, num_classes=0)
    neck = (
        nn.Sequential(nn.Linear(512, 256), nn.BatchNorm1d(256)) if has_bottleneck else nn.Identity()
    )
    head = weight_norm(nn.Linear(256, _CLASSES)) if has_bottleneck else nn.Linear(512, _CLASSES)
    model = nn.Sequential(nn.Sequential(_to_input, backbone, neck), head)

    @torch.enable_grad()
    def fit() -> list[Tensor]:
        # Its weights are larger, so the same rate would hardly move them.
        rate = 1e-2 if "a1" in weights else 1e-3
        new = {"params": [*neck.parameters(), *head.parameters()], "lr": 1e-2}
        groups = [{"params": backbone.parameters(), "lr": rate}, new]
        optimiser = torch.optim.SGD(groups, momentum=0.9, nesterov=True, weight_decay=1e-3)
        (crops, truth), generator = _read(features, PHOTO), torch.Generator().manual_seed(0)
        for _ in range(_EPOCHS):
            for batch in torch.randperm(len(truth)).tensor_split(len(truth) // 32):
                logits = model(_weak(crops[batch], generator))
                cross_entropy(logits, truth[batch], label_smoothing=0.1).backward()
                optimiser.step()
                optimiser.zero_grad()
        return list(model.state_dict().values())

    trained = features.recall(f"paper_{weights}_{has_bottleneck}", fit)
    model.load_state_dict(dict(zip(model.state_dict(), trained, strict=True)))
    return model.to(memory_format=torch.channels_last).eval()


def _find_sources(
    features: FeatureCache, model: nn.Sequential
) -> tuple[PseudoSource, PseudoSource]:
    """The made-up features, and real ones."""
    found = torch.cat([model[0](each) for each in _read(features, PHOTO)[0].split(128)])
    made = PseudoSource.generate(model[1], found.shape[1], _CLASSES, found.device)
    scores = model[1](found).softmax(1)
    return made, PseudoSource(normalize(found), scores, scores.argmax(1))


def _play(features: FeatureCache, setting: Setting) -> list[Tensor]:
    """The answers, and their truth."""
    model = copy.deepcopy(_train(features, setting.weights, setting.has_bottleneck))
    source = _find_sources(features, model)[setting.has_real_features]
    norms = (each for each in model.modules() if isinstance(each, nn.modules.batchnorm._BatchNorm))
    trained = nn.ModuleList(norms) if setting.is_tent else model[0]
    model.requires_grad_(False)
    optimiser = torch.optim.SGD(
        trained.requires_grad_().parameters(), setting.learning_rate, 0.9, nesterov=True
    )
    (crops, truth), generator = _read(features, CARTOON), torch.Generator().manual_seed(0)
    order = torch.cat(
        [torch.randperm(len(truth), generator=generator) for _ in range(setting.passes)]
    )
    answers = []
    for batch in order.tensor_split(len(order) // setting.batch_size):
        images = crops[batch]
        with torch.enable_grad():
            if setting.is_tent:
                loss = entropy(plain := model.train()(images).softmax(1)).mean()
            else:
                found = model.train()[0](
                    _weak(images, generator) if setting.has_weak_view else images
                )
                plain, strong = (
                    model[1](found).softmax(1),
                    model(_strong(images, generator)).softmax(1),
                )
                near, doubt = source.find_positives(found.detach(), plain.argmax(1)), entropy(plain)
                near = near.where((doubt < doubt.mean())[:, None], POSITIVES * plain.detach())
                terms = consistency(plain, strong), attraction(plain, near), dispersion(plain)
                loss = torch.stack(terms) @ plain.new_tensor(setting.losses)
            loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        answers.append(plain.detach() if setting.is_tent else model.eval()(images).softmax(1))
    return [torch.cat(answers), truth[order]]


def _compare_features(features: FeatureCache, has_bottleneck: bool) -> list[str]:
    made, real = _find_sources(features, _train(features, Setting.weights, has_bottleneck))
    cosines = (
        made.features.float() @ real.features.T,
        (real.features @ real.features.T).fill_diagonal_(0),
    )
    figures = [
        *(each.amax(1).mean() for each in cosines),
        *(e.scores.amax(1).mean() for e in (made, real)),
    ]
    return ["the paper's" if has_bottleneck else "plain", *(f"{each:.2f}" for each in figures)]


@click.command()
@assets_option
@cache_option
@torch.no_grad()
def main(assets: Path, cache: Path) -> None:
    features = FeatureCache(assets, cache)
    click.echo(format_table(["setting", "source", "adapted", "in the last quarter"], []))
    for name, setting in _list_settings():
        crops, classes = _read(features, CARTOON)
        model = _train(features, setting.weights, setting.has_bottleneck)
        own = torch.cat([model(each) for each in crops.split(128)]).softmax(1)
        answers, truth = features.recall(f"paper_{name}", lambda: _play(features, setting))  # noqa: B023
        last = -len(truth) // 4
        scores = score(own, classes), score(answers, truth), score(answers[last:], truth[last:])
        click.echo(f"| {name} | {' | '.join(f'{each.class_mean:.1f}' for each in scores)} |")
    header = [
        "head",
        "made-up to nearest real",
        "real to nearest real",
        "confidence: made-up",
        "real",
    ]
    click.echo(
        "\n" + format_table(header, [_compare_features(features, each) for each in (True, False)])
    )


if __name__ == "__main__":
    main()
