"""Measures the learners, and prints the tables of docs/learners.md."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import mean

import click

from benchmarks import specialist_streams as specialist
from benchmarks.features import FeatureCache, assets_option, cache_option
from benchmarks.learner_runs import METHODS, LearnerRun, Outcome
from benchmarks.streams import Case, main_cases, stress_cases
from benchmarks.tables import format_table


def _group(name: str) -> list[Case]:
    return [case for case in (*main_cases(), *stress_cases()) if case.group == name]


GROUPS = {
    "nine specialist": list(specialist.shuffled_cases())[: len(specialist.NINE)],
    "biased, mild shift": list(specialist.mild_cases()),
    "ConvNeXt": list(specialist.shuffled_cases("convnext"))[2:5],
    "pacs-iid": _group("pacs-iid"),
    "skewed specialist": list(specialist.skewed_cases(sets=specialist.NINE))[1::9],
}


def _measure_gain(outcomes: Sequence[Outcome], method: str) -> str:
    gains = (each.learned[method].class_mean - each.without[method].class_mean for each in outcomes)
    return f"{mean(gains):+.1f}"


def _find_worst(outcomes: Sequence[Outcome], method: str) -> str:
    """Of any stream, in plain or class-mean accuracy."""
    changes = (
        getattr(each.learned[method], measure) - getattr(each.without[method], measure)
        for each in outcomes
        for measure in ("plain", "class_mean")
    )
    return f"{min(changes):+.1f}"


def _list_rows(
    features: FeatureCache, learner: str, groups: Sequence[str], *, guard: bool
) -> Iterator[list[str]]:
    for group in groups:
        outcomes = [LearnerRun(case, learner, guard).outcome(features) for case in GROUPS[group]]
        yield [
            f"{group} ({len(outcomes)})",
            *(judge(outcomes, m) for judge in (_measure_gain, _find_worst) for m in METHODS),
            f"{sum(o.rollbacks for o in outcomes)} of {sum(o.steps for o in outcomes)}",
            f"{mean(o.share_in_use for o in outcomes):.0%}",
        ]


@click.command()
@assets_option
@cache_option
@click.option("--learner", default="pstarc")
@click.option("--guard/--no-guard", default=True)
@click.option(
    "--group", "groups", multiple=True, type=click.Choice(list(GROUPS)), default=list(GROUPS)
)
def main(assets: Path, cache: Path, learner: str, guard: bool, groups: Sequence[str]) -> None:
    header = ["streams", "gain alone", "with `consensus`", "worst alone", "with `consensus`"]
    rows = _list_rows(FeatureCache(assets, cache), learner, groups, guard=guard)
    click.echo(format_table([*header, "steps undone", "in use"], rows))


if __name__ == "__main__":
    main()
