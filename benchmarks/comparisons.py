"""Tables that set the scores of several setups side by side."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from benchmarks.results import Results
from benchmarks.scoring import Setup
from benchmarks.streams import Case
from benchmarks.tables import format_table

SOURCE, DEFAULT = Setup("source"), Setup("consensus")


def compare(
    results: Results,
    setups: Mapping[str, Setup],
    cases: Sequence[Case],
    measure: str = "class_mean",
    *,
    with_mean: bool = True,
) -> str:
    columns = [results.by_group(setup, cases) for setup in setups.values()]
    digits = 3 if measure == "calibration_error" else 1
    rows = [
        [group, *(f"{getattr(column[group], measure):.{digits}f}" for column in columns)]
        for group in columns[0]
        if with_mean or group != "mean"
    ]
    return format_table(["group", *setups], rows)


def list_losses(results: Results, checks: Iterable[tuple[str, Setup, Sequence[Case]]]) -> str:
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
        worst = cases[int(gains.min(1).argmin())].name
        rows.append(
            [title, f"{lost.sum()} of {len(cases)}", *(f"{g:+.1f}" for g in gains.min(0)), worst]
        )
    return format_table(
        ["setup", "over 1 point under", "worst plain", "worst class-mean", "worst stream"], rows
    )
