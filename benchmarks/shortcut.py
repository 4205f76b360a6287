"""What skipping the extractor costs, and how much it skips: the tables of docs/speed.md."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import click
import numpy as np
import torch

from acclimate.options import GENERIC
from acclimate.streams.student import Tuning
from acclimate_service.cli.replay.details import SURE, measure_auroc
from acclimate_service.cli.replay.feedback import Feedback
from benchmarks import specialist_streams, streams
from benchmarks.comparisons import DEFAULT, list_losses
from benchmarks.features import FeatureCache, assets_option, cache_option
from benchmarks.harness import new_stream
from benchmarks.results import Results, start_workers
from benchmarks.scoring import Setup
from benchmarks.signals import report_drift
from benchmarks.strangers import NO_CLASS, WithStrangers
from benchmarks.streams import Case
from benchmarks.tables import format_table

_SWEPT = {"sampled": (32, 128), "disagreement": (0.003, 0.015), "warm_up": (512,)}
_WINDOW = 256


def _compare(
    results: Results, cases: Sequence[Case], setup: Setup, *, with_mean: bool
) -> Iterator[list[str]]:
    off, on = (results.by_group(each, cases) for each in (replace(setup, shortcut=None), setup))
    for group in list(on)[: None if with_mean else -1]:
        old, new = off[group], on[group]
        cells = f"{old.class_mean:.1f}", f"{new.class_mean:.1f}"
        yield [group, *cells, f"{new.skipped:.0f}%", f"{new.skipped_at_end:.0f}%"]


def _list_watched() -> dict[str, list[Case]]:
    own = [*streams.OWN_DOMAINS, *((f"{s.trade}-resnet", s) for s in specialist_streams.OWN)]
    shifted = [*streams.PAIRS[:3], *((f"{s.trade}-resnet", s) for s in specialist_streams.NINE)]
    return {
        domain: [
            WithStrangers(domain, model, [images, streams.FLICKR], share=0.03, longest=1000)
            for model, images in pairs
        ]
        for domain, pairs in {"own domain": own, "shifted": shifted}.items()
    }


@torch.no_grad()
def _watch(features: FeatureCache, domain: str, tuning: Tuning | None, number: int) -> list[float]:
    """After the warm-up, with a reference: `unfamiliar`'s AUROC, and the estimates' coverage."""
    case = _list_watched()[domain][number]
    images, truth, _ = case.build(features, [GENERIC], 0)
    stream = new_stream(reference=case.encode_reference(features, [GENERIC]), shortcut=tuning)
    scores, is_right, is_held, confidences = [], list[bool](), [], []
    for positions in torch.arange(len(images)).split(32):
        answers = stream.answer(images.select(positions.tolist()))
        scores.append(answers.unfamiliar)
        confidences.append(answers.probabilities.amax(1))
        is_right += (answers.classes == truth[positions]).tolist()
        estimated = stream.monitor.signals and stream.monitor.signals.estimated_accuracy
        if estimated and estimated.adapted and len(is_right) > _WINDOW:
            error = abs(estimated.adapted.accuracy - np.mean(is_right[-_WINDOW:]))
            is_held.append(error <= estimated.adapted.error)
    late, is_stranger = torch.cat(scores)[_WINDOW:], truth[_WINDOW:] == NO_CLASS
    auroc = measure_auroc(late[is_stranger], late[~is_stranger]) if is_stranger.any() else np.nan
    own, served = (
        float((each[_WINDOW:][is_stranger] > SURE).float().mean())
        for each in (images.logits.softmax(1).amax(1), torch.cat(confidences))
    )
    return [auroc, own, served, float(np.mean(is_held))]


def _report_signals(results: Results) -> str:
    rows = []
    for (domain, cases), tuning in product(_list_watched().items(), (None, Tuning())):
        watch = partial(_watch, results.cache, domain, tuning)
        auroc, *shares = np.nanmean(list(results.workers.map(watch, range(len(cases)))), 0)
        rows.append(
            [domain, "on" if tuning else "off", f"{auroc:.2f}", *(f"{s:.0%}" for s in shares)]
        )
    header = ["streams", "shortcut", "AUROC", "sure: your model", "as served", "estimate holds"]
    return format_table(header, rows)


def _sweep(results: Results, groups: Mapping[str, Sequence[Case]], setup: Setup) -> str:
    changes = [{}, *({name: value} for name, values in _SWEPT.items() for value in values)]
    rows = []
    for change in changes:
        tuned = replace(setup, shortcut=Tuning(**change))  # type: ignore[arg-type]
        means = [results.by_group(tuned, cases)["mean"] for cases in groups.values()]
        rows.append([str(change), *(f"{m.class_mean:.1f}, {m.skipped_at_end:.0f}%" for m in means)])
    return format_table(["change", *groups], rows)


@click.command()
@assets_option
@cache_option
@click.option("--seeds", default=3, help="Orders of each stream.")
@click.option("--sweep", is_flag=True, help="Compare other values of its constants.")
def main(assets: Path, cache: Path, seeds: int, sweep: bool) -> None:
    eleven, specialist = list(streams.main_cases()), list(specialist_streams.shuffled_cases())
    nine, setup = specialist[: len(specialist_streams.NINE)], replace(DEFAULT, seeds=seeds)
    with start_workers() as workers:
        results = Results(FeatureCache(assets, cache), workers)
        if sweep:
            click.echo(_sweep(results, {"eleven groups": eleven, "nine shifted": nine}, setup))
            return
        rows = [
            *_compare(results, eleven, setup, with_mean=True),
            *_compare(results, specialist, setup, with_mean=False),
        ]
        header = ["group", "off", "on", "skipped", "of the last 128"]
        click.echo(format_table(header, rows) + "\n")
        click.echo(list_losses(results, [("on", setup, [*eleven, *specialist])]) + "\n")
        click.echo(_report_signals(results) + "\n")
        drifting = [case for case in eleven if case.group.endswith("drift")]
        click.echo(report_drift(results.cache, drifting, Tuning()) + "\n")
        labelled = replace(
            setup, feedback=Feedback(feedback_share=0.05), labels_at_random=True, seeds=1
        )
        click.echo(
            format_table(
                ["5% labelled", *header[1:]], _compare(results, nine, labelled, with_mean=False)
            )
        )


if __name__ == "__main__":
    main()
