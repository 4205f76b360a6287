"""Measures the learners, and prints the tables of docs/learners.md."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import mean

import click

from benchmarks.features import FeatureCache, ImageSet, assets_option, cache_option
from benchmarks.learner_runs import ABLATIONS, METHODS, LearnerRun
from benchmarks.streams import BLURRED, FLICKR, NOISY, VAL, Case, main_cases, stress_cases
from benchmarks.tables import format_table


def _group(name: str) -> list[Case]:
    return [case for case in (*main_cases(), *stress_cases()) if case.group == name]


PACS_CASES = _group("pacs-iid")
ABLATED = PACS_CASES[1]
STEP_SIZES = (8, 16, 32, 64, 128)
CHANGING = Case(
    "changing",
    "resnet18.a1_in1k",
    [
        NOISY,
        ImageSet(VAL.folder, "contrast", 5),
        BLURRED,
        ImageSet(FLICKR.folder, "noise"),
        *(ImageSet(VAL.folder, kind, 5) for kind in ("fog", "pixelate", "frost")),
        ImageSet(FLICKR.folder, "jpeg_compression", 5),
        ImageSet(VAL.folder, "elastic_transform", 5),
        VAL,
    ],
)


def _guarded(cases: Sequence[Case], request_images: int = 0) -> list[LearnerRun]:
    return [LearnerRun(case, "pstarc", True, request_images=request_images) for case in cases]


SAFETY = {
    "pacs-iid": _guarded(PACS_CASES),
    "pacs-sorted": _guarded(_group("pacs-sorted")[1::2]),
    "single-class": _guarded(_group("single-class")[4:56:15]),
    "95%-one-class": _guarded(_group("95%-one-class")[8:56:15]),
    "one image per request": _guarded([PACS_CASES[1], _group("pacs-rsut")[3]], request_images=1),
    **{
        name: _guarded(_group(name)[:1])
        for name in ("imagenet-clean", "imagenet-corrupt", "imagenet-sorted", "imagenet-drift")
    },
    **{name: _guarded(_group(name)) for name in ("flickr-clean", "flickr-noise")},
    "10,000 changing": _guarded([CHANGING]),
}

WITHOUT_TENT = (
    "imagenet-clean",
    "imagenet-corrupt",
    "imagenet-drift",
    "flickr-clean",
    "flickr-noise",
)


def as_tent(run: LearnerRun) -> LearnerRun:
    return replace(run, learner="tent", guard=False)


def _means(features: FeatureCache, runs: Sequence[LearnerRun], side: str = "learned") -> list[str]:
    scores = [getattr(run.outcome(features), side) for run in runs]
    return [f"{mean(each[method].class_mean for each in scores):.1f}" for method in METHODS]


def _worst_changes(features: FeatureCache, runs: Sequence[LearnerRun]) -> list[str]:
    """For each method, the worst change of any stream, in plain or class-mean accuracy."""
    outcomes = [run.outcome(features) for run in runs]
    changes = [
        [
            getattr(each.learned[method], measure) - getattr(each.without[method], measure)
            for each in outcomes
            for measure in ("plain", "class_mean")
        ]
        for method in METHODS
    ]
    return [f"{min(each):+.1f}" for each in changes]


def _write_tables(features: FeatureCache) -> Iterator[str]:
    def compare(learners: Sequence[str], cases: Sequence[Case]) -> list[list[str]]:
        runs = {name: [LearnerRun(case, name) for case in cases] for name in learners}
        return [
            ["none", *_means(features, runs["pstarc"], "without")],
            *([name, *_means(features, each)] for name, each in runs.items()),
        ]

    header = ["learner", "alone", *METHODS[1:]]
    guarded = ["pstarc, guarded", *_means(features, SAFETY["pacs-iid"])]
    yield format_table(header, [*compare(["bn", "tent", "roid", "pstarc"], PACS_CASES), guarded])

    rows = []
    for name, runs in SAFETY.items():
        outcomes = [run.outcome(features) for run in runs]
        undone = f"{sum(o.rollbacks for o in outcomes)} of {sum(o.steps for o in outcomes)}"
        in_use = f"{mean(o.share_in_use for o in outcomes):.0%}"
        tent = ["", "", ""]
        if name not in WITHOUT_TENT:
            tent = _worst_changes(features, list(map(as_tent, runs)))
        rows.append([f"{name} ({len(runs)})", *_worst_changes(features, runs), undone, in_use])
        rows[-1] += tent[::2]
    extra = ["steps undone", "in use", "tent alone", "tent, consensus"]
    yield format_table(["streams", *header[1:], *extra], rows)

    for case in (ABLATED, PACS_CASES[4]):
        yield format_table(header, compare(["pstarc", *ABLATIONS, "taught"], [case]))
    yield format_table(
        ["images per step", *map(str, STEP_SIZES)],
        [
            [name]
            + [_means(features, [LearnerRun(ABLATED, name, False, n)])[0] for n in STEP_SIZES]
            for name in ("tent", "pstarc")
        ],
    )


@click.command()
@assets_option
@cache_option
def main(assets: Path, cache: Path) -> None:
    for table in _write_tables(FeatureCache(assets, cache)):
        click.echo(f"{table}\n")


if __name__ == "__main__":
    main()
