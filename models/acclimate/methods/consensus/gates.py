"""Logistic regressions that decide, from statistics of a stream, whether a step is safe.

`python -m benchmarks.fit_gates` refits them, and writes gates.json.
"""

import json
from collections.abc import Mapping
from importlib.resources import files
from typing import TypeAlias

Gate: TypeAlias = Mapping[str, float]
"""A weight for each statistic, and an `intercept`."""

GATES: Mapping[str, Gate] = json.loads(files(__package__).joinpath("gates.json").read_bytes())


def find_log_odds(gate: Gate, statistics: Mapping[str, float]) -> float:
    """Above 0, the gate is open."""
    return gate["intercept"] + sum(gate.get(name, 0) * value for name, value in statistics.items())
