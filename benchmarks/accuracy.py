"""Runs the accuracy benchmark, and writes its tables and its plot."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import click
from matplotlib.figure import Figure

from acclimate_service.cli.replay.feedback import Feedback
from benchmarks import streams
from benchmarks.ablations import ABLATIONS
from benchmarks.comparisons import DEFAULT, SOURCE, compare, list_losses
from benchmarks.features import FeatureCache, assets_option, cache_option
from benchmarks.results import Results, start_workers
from benchmarks.scoring import Setup
from benchmarks.tables import format_table

_ONE_SEED_NOTE = "One seed."
ONE_SEED = replace(DEFAULT, seeds=1)
METHODS = {name: Setup(name) for name in ("source", "knn", "robust-knn", "lame", "consensus")}
BATCH_SIZES = {"batch 32": ONE_SEED, "batch 1": replace(ONE_SEED, batch_size=1)}
FEEDBACK = {
    "no labels": DEFAULT,
    "2% labelled": Setup("consensus", feedback=Feedback(feedback_share=0.02)),
    "a tenth of them wrong": Setup(
        "consensus", feedback=Feedback(feedback_share=0.02, wrong_share=0.1)
    ),
}


def _write_sections(results: Results) -> Iterator[str]:
    main, stress = list(streams.main_cases()), list(streams.stress_cases())
    held_out, memory = list(streams.held_out_cases()), list(streams.memory_cases())
    both = main + stress
    yield "# Accuracy"
    yield (
        "Written by `python -m benchmarks.accuracy`; see [benchmarks.md](benchmarks.md) for "
        "the method.\nFigures are class-mean accuracy in per cent unless a heading says otherwise."
    )
    yield "![Accuracy of each method in each group](accuracy.png)"
    yield "## The eleven groups"
    yield compare(results, METHODS, main)
    yield "## Streams meant to break it"
    yield compare(results, METHODS, stress)
    yield "## The same, by plain accuracy"
    yield compare(results, METHODS, stress, "plain")
    yield "## Set aside: two ViTs and seven corruptions"
    yield compare(results, METHODS, held_out)
    yield "## Streams that end up under the source"
    yield list_losses(
        results,
        [
            *((name, setup, both) for name, setup in METHODS.items() if setup != SOURCE),
            ("consensus, set aside", DEFAULT, held_out),
        ],
    )
    yield "## Feedback"
    yield compare(results, FEEDBACK, main)
    yield "## Batch size"
    yield _ONE_SEED_NOTE
    yield compare(results, BATCH_SIZES, main)
    yield "## Expected calibration error"
    yield compare(results, {"source": SOURCE, "consensus": DEFAULT}, main, "calibration_error")
    yield "## Expected calibration error, set aside"
    yield compare(results, {"source": SOURCE, "consensus": DEFAULT}, held_out, "calibration_error")
    yield "## Memory: the last 500 of ten banks' worth of blurred images"
    yield compare(results, {"source": SOURCE, "consensus": DEFAULT}, memory)
    yield "## Ablation"
    yield _ONE_SEED_NOTE
    hard = [case for case in stress if case.group in ("single-class", "thin-classes")]
    rows = []
    for name, setup in {
        "whole": ONE_SEED,
        **{name: Setup(name, seeds=1) for name in ABLATIONS},
    }.items():
        groups = results.by_group(setup, hard) | results.by_group(setup, main)
        shown = (
            "mean",
            "pacs-iid",
            "pacs-sorted",
            "imagenet-corrupt",
            "single-class",
            "thin-classes",
        )
        rows.append([name, *(f"{groups[group].class_mean:.1f}" for group in shown)])
    yield format_table(["consensus", "eleven groups", *shown[1:]], rows)


def _draw(results: Results, path: Path) -> None:
    figure = Figure(figsize=(9, 5), dpi=120, layout="constrained")
    axes = figure.subplots()
    for (name, setup), marker in zip(METHODS.items(), "|vsxo", strict=True):
        groups = results.by_group(setup, list(streams.main_cases()))
        axes.plot(
            [s.class_mean for s in groups.values()],
            list(groups),
            marker,
            label=name,
            markersize=8,
            mew=1.5,
        )
    axes.set(xlabel="class-mean accuracy (%)", xlim=(20, 100))
    axes.invert_yaxis()
    axes.grid(axis="y", color="#e4e6ea")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(METHODS), frameon=False)
    figure.savefig(path)


@click.command()
@assets_option
@cache_option
@click.option("--out", type=click.Path(exists=True, path_type=Path), default="docs")
def main(assets: Path, cache: Path, out: Path) -> None:
    with start_workers() as workers:
        results, sections = Results(FeatureCache(assets, cache), workers), []
        for section in _write_sections(results):
            click.echo(f"{section}\n")
            sections.append(section)
        (out / "accuracy.md").write_text("\n\n".join(sections) + "\n")
        _draw(results, out / "accuracy.png")


if __name__ == "__main__":
    main()
