"""Measures the signals that need no labels, and prints the tables of docs/signals.md."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import pairwise, product
from multiprocessing import get_context
from pathlib import Path

import click
import numpy as np
import torch

from acclimate.engines.encoder import Encoded
from acclimate.options import BANK_CAPACITY, GENERIC, MODEL
from acclimate.signals.recent_answers import WINDOW
from acclimate.streams.stream import Stream
from benchmarks import streams
from benchmarks.features import FeatureCache, assets_option, cache_option
from benchmarks.harness import new_stream
from benchmarks.streams import Case
from benchmarks.tables import format_table

_SEEDS = 3
_STEADY_SEEDS = 10


def play(images: Encoded, method: str, batch_size: int = 32) -> Iterator[tuple[Stream, list[int]]]:
    """After each batch: the stream, and every adapted answer so far."""
    stream = new_stream(method, BANK_CAPACITY)
    answers: list[int] = []
    for positions in torch.arange(len(images)).split(batch_size):
        answers += stream.answer(images.select(positions.tolist())).probabilities.argmax(1).tolist()
        yield stream, answers


def find_change_points(images: Encoded) -> list[int]:
    *_, (stream, _) = play(images, "source")
    return stream.monitor.signals.drift.change_points if stream.monitor.signals else []


def _measure_errors(cache: FeatureCache, method: str, name: str) -> list[list[float]]:
    """The source's and the adapted estimate's error: while the window fills, and once full."""
    errors: list[list[list[float]]] = [[], []]
    for seed in range(_SEEDS):
        images, truth, _ = streams.all_cases()[name].build(cache, [GENERIC], seed)
        for stream, answers in play(images, method):
            signals, end = stream.monitor.signals, len(answers)
            if signals and (estimated := signals.estimated_accuracy) and end % 32 == 0:
                assert estimated.adapted
                guesses = torch.stack([images.logits[:end].argmax(1), torch.tensor(answers)])
                true = (guesses == truth[:end])[:, -WINDOW:].float().mean(1).numpy()
                found = np.array([estimated.source.accuracy, estimated.adapted.accuracy])
                errors[signals.window == WINDOW].append(np.abs(found - true).tolist())
    return [np.mean(each, 0).tolist() if each else [np.nan] * 2 for each in errors]


def _average_groups(cases: Sequence[Case], errors: Sequence[list[list[float]]]) -> list[str]:
    groups = defaultdict(list)
    for case, error in zip(cases, errors, strict=True):
        groups[case.group].append(error)
    means = np.nanmean([np.nanmean(each, 0) for each in groups.values()], 0)
    return [f"{100 * value:.1f}" for value in means[::-1].flatten()]


def _list_drifting() -> Iterator[Case]:
    listed = [*streams.main_cases(), *streams.held_out_cases()]
    yield from (case for case in listed if case.group in ("pacs-drift", "imagenet-drift"))
    for case in listed:
        if case.group.startswith("resnet ") and case.sets[0].folder == streams.VAL.folder:
            yield Case("set aside", MODEL, [streams.TRAIN, *case.sets])


def _report_drift(cache: FeatureCache) -> str:
    delays, spurious = defaultdict[str, list[float]](list), defaultdict[str, int](int)
    for case in _list_drifting():
        for seed in range(_STEADY_SEEDS):
            # Cut short at random, so that a change falls anywhere in a batch.
            images = case.build(cache, [GENERIC], seed)[0]
            images = images.select(range(random.Random(seed).randrange(500), len(images)))
            sets = [id_.rpartition("/")[0] for id_ in images.ids]
            starts = [at for at, pair in enumerate(pairwise(sets), 1) if pair[0] != pair[1]]
            points = find_change_points(images)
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


@click.command()
@assets_option
@cache_option
def main(assets: Path, cache: Path) -> None:
    features = FeatureCache(assets, cache)
    click.echo(f"{_report_drift(features)}\n\n{_report_false_alarms(features)}\n")
    tables = {"main": list(streams.main_cases()), "set aside": list(streams.held_out_cases())}
    rows = []
    with ProcessPoolExecutor(None, get_context("spawn"), torch.set_num_threads, (1,)) as workers:
        for (title, cases), method in product(tables.items(), ("source", "consensus")):
            measure = partial(_measure_errors, features, method)
            errors = list(workers.map(measure, [case.name for case in cases]))
            rows.append([f"`{method}`", title, *_average_groups(cases, errors)])
    columns = ["source", "adapted", "source, filling", "adapted, filling"]
    click.echo(format_table(["method", "streams", *columns], rows))


if __name__ == "__main__":
    main()
