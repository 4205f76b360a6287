"""Measures `acclimate adapt` on images that it did not see, and prints docs/adapt.md's table."""

import contextlib
import random
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, field
from pathlib import Path

import click
import numpy as np
import torch
from torch import Tensor

from acclimate.bank import UNLABELLED
from acclimate.engines.devices import choose_device, has_bf16
from acclimate.imaging.preprocessing import Preprocessing
from acclimate.learners.trainer import Trainer
from acclimate.offline.collection import Collection
from acclimate.offline.training import Training
from acclimate.offline.workspace import Workspace
from acclimate.options import GENERIC, RECIPES, VOTING_METHODS, Schedule
from acclimate_service.cli.replay.orders import arrange
from benchmarks.features import FeatureCache, assets_option, cache_option
from benchmarks.learners import GROUPS
from benchmarks.scoring import Setup, play, score
from benchmarks.streams import Case
from benchmarks.tables import format_table

_GROUPS = ("pacs-iid", "nine specialist", "biased, mild shift")
_MOST_SEEN = 400


@dataclass(frozen=True)
class _Crops(Collection):
    """From memory, since a simulated shift has no files."""

    crops: Tensor = field(kw_only=True)

    def read(self, batches: Iterable[Tensor], preprocessing: Preprocessing) -> Iterator[Tensor]:
        return (self.crops[batch] for batch in batches)


def _split(case: Case, truth: Tensor) -> tuple[list[int], list[int]]:
    """The images to adapt on, and all the rest to score."""
    rng, is_pacs = random.Random(0), case.sets[0].trade == "pacs"
    pool = rng.sample(range(len(truth)), int((0.8 if is_pacs else 0.6) * len(truth)))
    seen = (
        [pool[at] for at in arrange(truth[pool].tolist(), "rsut", rng)]
        if is_pacs
        else pool[:_MOST_SEEN]
    )
    return seen, sorted(set(range(len(truth))) - set(seen))


@torch.no_grad()
def _adapt(features: FeatureCache, case: Case, schedule: Schedule) -> list[Tensor]:
    """The new model's logits for the images that it did not see."""
    (images,), model, device = case.sets, case.model, choose_device("auto")
    seen, unseen = _split(case, features.truth(images, model))
    generic, crops = (
        features.encode(images, model, [GENERIC]).generic_features,
        features.crops(images, model),
    )
    paths, labels = features.paths(images)[: len(seen)], torch.full([len(seen)], UNLABELLED)
    trainer = Trainer(features.load(model), device, bf16=has_bf16(device))
    training = Training(trainer, _Crops(paths, generic[seen], labels, crops=crops[seen]), schedule)
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Workspace(Path(folder, "run"), "")) as workspace,
    ):
        training.run(workspace, lambda count: None)
    return [torch.cat([trainer.run(each)[0] for each in crops[unseen].split(16)]).cpu()]


def measure(features: FeatureCache, case: Case, schedule: Schedule) -> list[float]:
    """Class-mean accuracy before and after, and that of the online default on the whole stream."""
    (images,), name = (
        case.sets,
        " ".join(map(str, (case.name, *astuple(schedule)))).replace("/", "-"),
    )
    truth = features.truth(images, case.model)
    unseen = _split(case, truth)[1]
    before = features.encode(images, case.model, [GENERIC]).logits[unseen]
    (after,) = features.recall(f"adapted/{name}", lambda: _adapt(features, case, schedule))
    online = play(features, case, Setup("consensus"), seed=0).class_mean
    return [*(score(each.softmax(1), truth[unseen]).class_mean for each in (before, after)), online]


@click.command()
@assets_option
@cache_option
@click.option("--group", "groups", multiple=True, type=click.Choice(_GROUPS), default=_GROUPS)
@click.option("--recipe", type=click.Choice(list(RECIPES)), default=Schedule.recipe)
@click.option("--method", type=click.Choice(VOTING_METHODS), default=Schedule.method)
def main(assets: Path, cache: Path, groups: Sequence[str], recipe: str, method: str) -> None:
    features, rows = FeatureCache(assets, cache), []
    for group in groups:
        scores = [
            measure(features, case, Schedule(recipe=recipe, method=method))
            for case in GROUPS[group]
        ]
        names = [
            *(case.name.removeprefix(case.group).strip() for case in GROUPS[group]),
            f"**{group}**",
        ]
        for name, each in zip(names, [*scores, np.mean(scores, 0).tolist()], strict=True):
            rows.append([name, *(f"{figure:.1f}" for figure in each)])
    click.echo(format_table(["model and images", "before", "after", "online"], rows))


if __name__ == "__main__":
    main()
