"""Measures the learners, and prints the table of docs/learners.md."""

from collections.abc import Sequence
from pathlib import Path
from statistics import mean

import click

from benchmarks import specialist_streams as specialist
from benchmarks.features import FeatureCache, assets_option, cache_option
from benchmarks.learner_runs import LearnerRun
from benchmarks.scoring import Setup, play
from benchmarks.streams import Case, main_cases, stress_cases
from benchmarks.tables import format_table


def _group(name: str) -> list[Case]:
    return [case for case in (*main_cases(), *stress_cases()) if case.group == name]


GROUPS = {
    "nine specialist": list(specialist.shuffled_cases())[: len(specialist.NINE)],
    "biased, mild shift": list(specialist.mild_cases()),
    "ConvNeXt": [list(specialist.shuffled_cases("convnext"))[at] for at in (1, 2, 3, 6)],
    "pacs-iid": _group("pacs-iid"),
    "skewed specialist": list(specialist.skewed_cases(sets=specialist.NINE))[1::9],
}


def _describe_group(features: FeatureCache, group: str) -> list[str]:
    cases = GROUPS[group]
    tent, unguarded, guarded = (
        [LearnerRun(case, *settings).outcome(features) for case in cases]
        for settings in (("tent", False, 64), ("pstarc", False), ("pstarc", True))
    )
    columns = [
        [each.without for each in guarded],
        *([each.learned for each in outcomes] for outcomes in (tent, unguarded, guarded)),
        [play(features, case, Setup("consensus"), seed=0) for case in cases],
    ]
    worst = min(
        getattr(each.learned, measure) - getattr(each.without, measure)
        for each in guarded
        for measure in ("plain", "class_mean")
    )
    means = (f"{mean(each.class_mean for each in column):.1f}" for column in columns)
    undone = f"{sum(o.rollbacks for o in guarded)} of {sum(o.steps for o in guarded)}"
    return [f"{group} ({len(cases)})", *means, f"{worst:+.1f}", undone]


@click.command()
@assets_option
@cache_option
@click.option(
    "--group", "groups", multiple=True, type=click.Choice(list(GROUPS)), default=list(GROUPS)
)
def main(assets: Path, cache: Path, groups: Sequence[str]) -> None:
    header = ["streams", "your model", "Tent", "pSTarC, unguarded", "**pSTarC**", "`consensus`"]
    rows = (_describe_group(FeatureCache(assets, cache), group) for group in groups)
    click.echo(format_table([*header, "worst", "steps undone"], rows))


if __name__ == "__main__":
    main()
