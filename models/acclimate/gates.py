"""Logistic regressions on named statistics. Each package keeps its own in `gates.json`.

`python -m benchmarks.fit_gates` refits those of `consensus`, and `benchmarks.fit_signals` those of
the signals.
"""

import json
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

type Gate = Mapping[str, float]
"""A weight for each statistic, and an `intercept`."""


def load_gates(package: str) -> dict[str, Gate]:
    gates: dict[str, Gate] = json.loads(files(package).joinpath("gates.json").read_bytes())
    return gates


def find_log_odds(gate: Gate, statistics: Mapping[str, Any]) -> Any:
    """Above 0, the gate is open. The statistics are numbers, or tensors with one for each row."""
    return gate["intercept"] + sum(gate.get(name, 0) * value for name, value in statistics.items())
