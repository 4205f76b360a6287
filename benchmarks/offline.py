"""Measures `acclimate adapt` on images that it did not see, and prints docs/adapt.md's tables."""

import contextlib
import random
import tempfile
from dataclasses import astuple
from itertools import product
from pathlib import Path
from statistics import mean

import click
import torch
from torch import Tensor

from acclimate.engines.devices import choose_device, has_bf16
from acclimate.learners.trainer import Trainer
from acclimate.offline.collection import Collection
from acclimate.offline.training import Training
from acclimate.offline.workspace import Workspace
from acclimate.options import GENERIC, RECIPES, VOTING_METHODS, Schedule
from acclimate_service.cli.replay.orders import arrange
from benchmarks.features import FeatureCache, assets_option, cache_option
from benchmarks.harness import load_model
from benchmarks.scoring import score
from benchmarks.streams import PAIRS
from benchmarks.tables import format_table

COMPARED_PAIRS = (1, 2, 3)
COMPARED = [Schedule(recipe=r, method=m, epochs=3) for r, m in product(RECIPES, VOTING_METHODS)]


def _split(truth: Tensor) -> tuple[list[int], list[int]]:
    """The RSUT version of four fifths of a domain to adapt on, and all the rest to score."""
    rng = random.Random(0)
    pool = rng.sample(range(len(truth)), int(0.8 * len(truth)))
    seen = [pool[at] for at in arrange(truth[pool].tolist(), "rsut", rng)]
    return seen, sorted(set(range(len(truth))) - set(seen))


@torch.no_grad()
def _adapt(features: FeatureCache, pair: int, schedule: Schedule) -> float:
    model, images = PAIRS[pair]
    truth, paths = features.truth(images, model), features.paths(images)
    generic, (seen, unseen) = (
        features.encode(images, model, [GENERIC]).generic_features,
        _split(truth),
    )
    device = choose_device("auto")
    trainer = Trainer(load_model(features.locate(model)), device, bf16=has_bf16(device))
    training = Training(trainer, Collection([paths[at] for at in seen], generic[seen]), schedule)
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Workspace(Path(folder, "run"), "")) as workspace,
    ):
        training.run(workspace, lambda count: None)
    batches = torch.tensor(unseen).split(16)
    crops = Collection(paths, generic).read(batches, trainer.source.preprocessing)
    logits = torch.cat([trainer.run(each)[0] for each in crops]).cpu()
    return score(logits.softmax(1), truth[unseen]).class_mean


def measure(features: FeatureCache, pair: int, schedule: Schedule | None) -> float:
    """Class-mean accuracy after that schedule, or of the source."""
    if not schedule:
        model, images = PAIRS[pair]
        truth, logits = (
            features.truth(images, model),
            features.encode(images, model, [GENERIC]).logits,
        )
        unseen = _split(truth)[1]
        return score(logits[unseen].softmax(1), truth[unseen]).class_mean
    path = features.folder.parent / "offline" / " ".join(map(str, (pair, *astuple(schedule))))
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        path.write_text(str(_adapt(features, pair, schedule)))
    return float(path.read_text())


@click.command()
@assets_option
@cache_option
def main(assets: Path, cache: Path) -> None:
    features = FeatureCache(assets, cache)

    def tabulate(pairs: list[int], schedules: dict[str, Schedule | None]) -> None:
        names = [f"{PAIRS[at][0][5:]} → {PAIRS[at][1].folder[5:].split('_')[0]}" for at in pairs]
        rows = []
        for name, schedule in schedules.items():
            scores = [measure(features, pair, schedule) for pair in pairs]
            rows.append([name, *(f"{each:.1f}" for each in (*scores, mean(scores)))])
        click.echo(format_table(["", *names, "mean"], rows) + "\n")

    tabulate(list(range(len(PAIRS))), {"source": None, "default": Schedule()})
    tabulate(list(COMPARED_PAIRS), {f"{each.recipe}, {each.method}": each for each in COMPARED})


if __name__ == "__main__":
    main()
