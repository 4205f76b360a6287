"""Measures drift, and prints its tables of docs/signals.md."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import compress, pairwise, product
from pathlib import Path

import click
import numpy as np
import torch

from acclimate.engines.encoder import Encoded
from acclimate.options import GENERIC, MODEL
from acclimate.streams.student import Tuning
from benchmarks import specialist_streams as specialist
from benchmarks import streams
from benchmarks.features import FeatureCache, assets_option, cache_option
from benchmarks.harness import new_stream
from benchmarks.streams import Case
from benchmarks.tables import format_table

_SEEDS = 3
_STEADY_SEEDS = 10


def find_change_points(images: Encoded, shortcut: Tuning | None = None) -> list[int]:
    stream = new_stream("source", shortcut=shortcut)
    for positions in torch.arange(len(images)).split(32):
        stream.answer(images.select(positions.tolist()))
    return stream.monitor.signals.drift.change_points if stream.monitor.signals else []


def _list_drifting() -> Iterator[Case]:
    listed = [*streams.main_cases(), *streams.held_out_cases()]
    yield from (case for case in listed if case.group in ("pacs-drift", "imagenet-drift"))
    for case in listed:
        if case.group.startswith("resnet ") and case.sets[0].folder == streams.VAL.folder:
            yield Case("set aside", MODEL, [streams.TRAIN, *case.sets])


def report_drift(cache: FeatureCache, cases: Iterable[Case], shortcut: Tuning | None = None) -> str:
    delays, spurious = defaultdict[str, list[float]](list), defaultdict[str, int](int)
    for case in cases:
        for seed in range(_STEADY_SEEDS):
            # Cut short at random, so that a change falls anywhere in a batch.
            images = case.build(cache, [GENERIC], seed)[0]
            images = images.select(range(random.Random(seed).randrange(500), len(images)))
            sets = [id_.rpartition("/")[0] for id_ in images.ids]
            starts = [at for at, pair in enumerate(pairwise(sets), 1) if pair[0] != pair[1]]
            points = find_change_points(images, shortcut)
            found = [min((p - at for p in points if p > at), default=np.inf) for at in starts]
            delays[case.group] += found
            spurious[case.group] += len(points) - int(np.isfinite(found).sum())
    rows = [
        [group, str(len(each)), f"{np.median(each):.0f}", f"{max(each):.0f}", str(spurious[group])]
        for group, each in delays.items()
    ]
    return format_table(
        ["drifting streams", "changes", "median delay", "longest", "other alarms"], rows
    )


def _report_false_alarms(cache: FeatureCache) -> str:
    cases = {
        (case.group == "bursts", case.sets[0].key): case
        for case in streams.all_cases().values()
        if len(case.sets) == 1
        and case.sets[0].views == 1
        and (case.order is streams.shuffled or case.group == "bursts")
    }
    tally = defaultdict[bool, list[int]](lambda: [0, 0])
    for (in_runs, _), case in cases.items():
        for seed in range(_STEADY_SEEDS):
            images = replace(case, classes=()).build(cache, [GENERIC], seed)[0]
            tally[in_runs][0] += len(images)
            tally[in_runs][1] += len(find_change_points(images))
    rows = [
        ["in runs of four of a class" if in_runs else "shuffled", f"{images:,}", str(alarms)]
        for in_runs, (images, alarms) in tally.items()
    ]
    return format_table(["steady streams", "images", "alarms"], rows)


def _report_from_reference(cache: FeatureCache) -> str:
    """What a stream says of its first 96 images."""
    shuffled = [*specialist.shuffled_cases(), *specialist.two_class_cases()]
    shuffled += (case for case in streams.main_cases() if case.group in ("pacs-same", "pacs-iid"))
    is_own = [case.group.endswith(("own", "same")) for case in shuffled]
    skewed = specialist.skewed_cases(sets=specialist.OWN)
    groups = {
        "own domain": list(compress(shuffled, is_own)),
        "own domain, skewed": [case for case in skewed if case.group != "class after class"],
        "shifted": [case for case, own in zip(shuffled, is_own, strict=True) if not own],
        "shifted, set aside": list(specialist.set_aside_cases()),
    }
    rows = []
    for group, cases in groups.items():
        kinds = Counter[str | None]()
        for case, seed in product(cases, range(_SEEDS)):
            images = case.build(cache, [GENERIC], seed)[0]
            stream = new_stream("source", reference=case.encode_reference(cache, [GENERIC]))
            stream.answer(images.select(range(min(96, len(images)))))
            kinds[stream.monitor.signals.drift.kind if stream.monitor.signals else None] += 1
        rows.append([group, *(str(kinds[kind]) for kind in ("images", "class_mix", "none"))])
    return format_table(["streams", "`images`", "`class_mix`", "`none`"], rows)


@click.command()
@assets_option
@cache_option
def main(assets: Path, cache: Path) -> None:
    features = FeatureCache(assets, cache)
    click.echo(report_drift(features, _list_drifting()) + "\n")
    for report in (_report_false_alarms, _report_from_reference):
        click.echo(report(features) + "\n")


if __name__ == "__main__":
    main()
