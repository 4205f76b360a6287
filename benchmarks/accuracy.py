"""Runs the accuracy benchmark, and writes its tables and its plot."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
from matplotlib.figure import Figure

from acclimate.options import GENERIC, MODEL
from acclimate_service.cli.replay.feedback import Feedback
from benchmarks import streams
from benchmarks.ablations import ABLATIONS
from benchmarks.features import FeatureCache, assets_option, cache_option
from benchmarks.results import Results, start_workers
from benchmarks.scoring import Setup
from benchmarks.streams import Case
from benchmarks.tables import format_table

_ONE_SEED_NOTE = "One seed."
_DINOV2_B = "vit_base_patch14_dinov2.lvd142m"
SOURCE, DEFAULT = Setup("source"), Setup("consensus")
ONE_SEED = replace(DEFAULT, seeds=1)
METHODS = {name: Setup(name) for name in ("source", "knn", "robust-knn", "lame", "consensus")}
EXTRACTORS = {
    "DINOv2-S": ONE_SEED,
    "DINOv2-B": replace(ONE_SEED, generics=(_DINOV2_B,)),
    "ResNet-50": replace(ONE_SEED, generics=(MODEL,)),
    "S + B": replace(ONE_SEED, generics=(GENERIC, _DINOV2_B)),
}
BATCH_SIZES = {"batch 32": ONE_SEED, "batch 1": replace(ONE_SEED, batch_size=1)}
FEEDBACK = {
    "no labels": DEFAULT,
    "2% labelled": Setup("consensus", feedback=Feedback(feedback_share=0.02)),
    "a tenth of them wrong": Setup(
        "consensus", feedback=Feedback(feedback_share=0.02, wrong_share=0.1)
    ),
}


def _compare(
    results: Results,
    setups: Mapping[str, Setup],
    cases: Sequence[Case],
    measure: str = "class_mean",
) -> str:
    columns = [results.by_group(setup, cases) for setup in setups.values()]
    digits = 3 if measure == "calibration_error" else 1
    rows = [
        [group, *(f"{getattr(column[group], measure):.{digits}f}" for column in columns)]
        for group in columns[0]
    ]
    return format_table(["group", *setups], rows)


def _losses(results: Results, checks: Iterable[tuple[str, Setup, Sequence[Case]]]) -> str:
    rows = []
    for title, setup, cases in checks:
        pairs = zip(
            results.by_case(setup, cases),
            results.by_case(replace(SOURCE, seeds=setup.seeds), cases),
            strict=True,
        )
        gains = np.array(
            [(new.plain - old.plain, new.class_mean - old.class_mean) for new, old in pairs]
        )
        lost = gains.min(1).round(6) < -1
        worst = cases[gains.min(1).argmin()].name
        rows.append(
            [title, f"{lost.sum()} of {len(cases)}", *(f"{g:+.1f}" for g in gains.min(0)), worst]
        )
    return format_table(
        ["setup", "over 1 point under", "worst plain", "worst class-mean", "worst stream"], rows
    )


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
    yield _compare(results, METHODS, main)
    yield "## Streams meant to break it"
    yield _compare(results, METHODS, stress)
    yield "## The same, by plain accuracy"
    yield _compare(results, METHODS, stress, "plain")
    yield "## Set aside: two ViTs and seven corruptions"
    yield _compare(results, METHODS, held_out)
    yield "## Streams that end up under the source"
    yield _losses(
        results,
        [
            *((name, setup, both) for name, setup in METHODS.items() if setup != SOURCE),
            ("consensus, set aside", DEFAULT, held_out),
            *(
                (f"consensus, {n}, one seed", EXTRACTORS[n], both)
                for n in ("DINOv2-B", "ResNet-50")
            ),
        ],
    )
    yield "## Feedback"
    yield _compare(results, FEEDBACK, main)
    yield "## Batch size"
    yield _ONE_SEED_NOTE
    yield _compare(results, BATCH_SIZES, main)
    yield "## Expected calibration error"
    yield _compare(results, {"source": SOURCE, "consensus": DEFAULT}, main, "calibration_error")
    yield "## Expected calibration error, set aside"
    yield _compare(results, {"source": SOURCE, "consensus": DEFAULT}, held_out, "calibration_error")
    yield "## Generic extractors"
    yield _ONE_SEED_NOTE
    yield _compare(results, EXTRACTORS, main)
    yield "## Memory: the last 500 of ten banks' worth of blurred images"
    yield _compare(results, {"source": SOURCE, "consensus": DEFAULT}, memory)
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
