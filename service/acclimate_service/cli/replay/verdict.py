"""Whether adaptation helps, judged over several orders of the same images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
from scipy.special import stdtrit

from acclimate_service.cli.replay.load import Answered

HARM = "harms"
Floats = npt.NDArray[np.float64]


@dataclass(frozen=True)
class Interval:
    """A gain in points, with its 95% interval."""

    value: float
    low: float
    high: float
    by_order: list[float]

    def __str__(self) -> str:
        return f"{self.value:+.1f} points (95% interval {self.low:+.1f} to {self.high:+.1f})"


@dataclass(frozen=True)
class Verdict:
    result: str
    """helps, harms, unchanged or unclear."""
    orders: int
    accuracy: Interval
    class_mean_accuracy: Interval
    cost_weighted_accuracy: Interval | None
    """If costs were given, this alone decides."""

    @property
    def sentence(self) -> str:
        finding = {
            "helps": "Adaptation helps on these images",
            HARM: "Adaptation does harm on these images",
            "unchanged": "Adaptation makes no difference on these images",
            "unclear": "These images do not show whether adaptation helps",
        }[self.result]
        orders = f"{self.orders} orders" if self.orders > 1 else "one order; add more with --orders"
        return f"{finding} ({orders})."

    def list_gains(self) -> dict[str, Interval]:
        gains = {"accuracy": self.accuracy, "class-mean": self.class_mean_accuracy}
        weighted = self.cost_weighted_accuracy
        return gains | ({"cost-weighted": weighted} if weighted else {})


def find_verdict(runs: Sequence[Answered], costs: Mapping[int, float]) -> Verdict | None:
    """None unless at least two files have a class."""
    rows = [
        (number, str(item.path), item.class_index, answer.source, answer.adapted)
        for number, run in enumerate(runs)
        for item, answer in run
        if item.class_index is not None
    ]
    if len({row[1] for row in rows}) < 2:
        return None
    order, path, truth, source, adapted = map(np.array, zip(*rows, strict=True))
    order, file = (np.unique(each, return_inverse=True)[1] for each in (order, path))
    outcome = 100.0 * (adapted == truth) - 100.0 * (source == truth)

    def estimate(weights: Floats) -> Interval:
        return _estimate_gain(outcome, weights / weights.sum(), order, file)

    plain, balanced = estimate(np.ones(len(truth))), estimate(1 / np.bincount(truth)[truth])
    weighted = estimate(np.array([costs.get(index, 1.0) for index in truth])) if costs else None
    deciding = [weighted] if weighted else [plain, balanced]
    result = "unclear" if outcome.any() else "unchanged"
    if any(each.high < 0 for each in deciding):
        result = HARM
    elif any(each.low > 0 for each in deciding) and all(each.value > 0 for each in deciding):
        result = "helps"
    return Verdict(result, len(plain.by_order), plain, balanced, weighted)


def _estimate_gain(
    outcome: Floats, weights: Floats, order: npt.NDArray[np.intp], file: npt.NDArray[np.intp]
) -> Interval:
    """Chance enters twice: in which files were given, and in the order of their arrival."""
    gain = float(weights @ outcome)
    # Cluster-robust variances, joined by Welch and Satterthwaite's rule.
    totals = [np.bincount(group, weights * (outcome - gain)) for group in (file, order)]
    parts = [(len(t) / (len(t) - 1) * float(t @ t), len(t) - 1) for t in totals if len(t) > 1]
    # One more file fixed and one broken (Bonett and Price), or a few changes would look certain.
    by_file = np.bincount(file, weights)
    parts.append((2 * (100 * float(by_file @ by_file)) ** 2, len(by_file) - 1))
    variance = sum(part for part, _ in parts)
    freedom = variance**2 / sum(part**2 / degrees for part, degrees in parts)
    reach = float(stdtrit(freedom, 0.975)) * variance**0.5
    by_order = np.bincount(order, weights * outcome) / np.bincount(order, weights)
    return Interval(gain, max(-100, gain - reach), min(100, gain + reach), by_order.tolist())
