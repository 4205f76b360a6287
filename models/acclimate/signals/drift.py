"""A two-sample test on generic features: the newest images against the stream's earlier ones."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from acclimate.bank import Bank, State
from acclimate.bank.probe import LEAST_SHIFT

_RECENT_ROWS, _FEWEST_ROWS = 128, 32
_ORIGIN_ROWS = 512
_LAGS = 8
# In standard deviations. Even where one direction holds all the variance, chance passes it in
# one test of 10,000.
_ALARM, _EARLY_ALARM = 10.0, 6.0
_COMPARED_ROWS = 96
# Beyond chance. A reference that was drawn a little differently is no news.
_LEAST_MIX_CHANGE = 0.15


@dataclass
class _Mean:
    """Of the rows that arrived before `clock`, since it was started."""

    clock: int = 0
    count: int = 0
    total: Tensor | float = 0.0

    def add(self, features: Tensor, clock: int) -> None:
        self.total = self.total + features.sum(0)
        self.count += len(features)
        self.clock = clock


class DriftDetector:
    """Keeps two means, since the rows behind them leave the bank in time."""

    def __init__(self, bank: Bank) -> None:
        self._bank = bank
        self._origin = _Mean()
        """The stream's first images."""
        self._era = _Mean()
        """Those since the last change, apart from the newest."""

    def check(self) -> bool:
        """Whether the images have changed. If so, later ones are compared with those from now."""
        rows, era = self._find_rows_after(self._era), self._era
        size = min(_RECENT_ROWS, (era.count + len(rows)) // 2, len(rows))
        if size < _FEWEST_ROWS:
            return False
        features, clock = self._bank.generic_features[rows], int(self._bank.arrival[rows[-size]])
        # Until the first change, the origin grows with the era.
        if self._origin.clock == era.clock and self._origin.count < _ORIGIN_ROWS:
            self._origin.add(features[:-size], clock)
        era.add(features[:-size], clock)
        if not era.count or _compare(era, features[-size:])[1] < _ALARM:
            return False
        self._era = _Mean(self._bank.clock)
        return True

    def measure(self) -> float:
        rows = self._find_rows_after(self._origin)[-_RECENT_ROWS:]
        if not self._origin.count or len(rows) < _FEWEST_ROWS:
            return 0.0
        return _compare(self._origin, self._bank.generic_features[rows])[0]

    def state_dict(self) -> State:
        means = {"origin": self._origin, "era": self._era}
        notes = {name: [mean.clock, mean.count] for name, mean in means.items()}
        return notes, {name: torch.as_tensor(mean.total) for name, mean in means.items()}

    def load_state_dict(self, notes: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self._origin, self._era = (
            _Mean(notes[name][0], notes[name][1], tensors[name]) for name in ("origin", "era")
        )

    def _find_rows_after(self, mean: _Mean) -> Tensor:
        rows = self._bank.newest(self._bank.capacity)
        return rows[self._bank.arrival[rows] >= mean.clock]


def compare_with_reference(bank: Bank) -> tuple[float | None, float | None, str | None]:
    """How far the newest images are from the reference, how far their class mix is, and which of
    the two differs. None with no reference, or too few images.
    """
    probe, reference = bank.probe, bank.reference
    rows = bank.newest(_COMPARED_ROWS) if probe else bank.arrival[:0]
    rows = rows[bank.arrival[rows] >= bank.own_since]
    if not (probe and reference) or len(rows) < _FEWEST_ROWS:
        return None, None, None
    answers, classes = bank.logits[rows].argmax(1), bank.logits.shape[1]
    mix, expected = (
        each.bincount(minlength=classes) / len(each) for each in (answers, reference.label)
    )
    # Images of a class that the reference lacks are far from it, and are no shift.
    is_known = torch.isin(answers, probe.classes)
    if is_known.sum() >= _FEWEST_ROWS / 2:
        rows, answers = rows[is_known], answers[is_known]
    # The mean of a class with few reference images is itself uncertain.
    sizes = reference.label.bincount(minlength=classes)[answers].clamp_min(1)
    shares = answers.bincount(minlength=classes)[answers] / len(answers)
    distance = probe.measure_shift(bank.generic_features[rows], float((shares / sizes).mean()))[1]
    mix_change = float((mix - expected).abs().sum()) / 2
    chance = float((expected * (1 - expected) / len(rows)).sqrt().sum())
    kind = "class_mix" if mix_change > _LEAST_MIX_CHANGE + chance else "none"
    return round(distance, 4), round(mix_change, 4), "images" if distance > LEAST_SHIFT else kind


def has_moved(mean: Tensor, count: int, recent: Tensor) -> bool:
    """Whether these features differ from `count` earlier ones. A false alarm only costs time."""
    return _compare(_Mean(0, count, count * mean), recent)[1] > _EARLY_ALARM


def _compare(earlier: _Mean, recent: Tensor) -> tuple[float, float]:
    """How far the two means are apart beyond chance: in units of the recent images' spread, and in
    standard deviations of chance. The second is the statistic of Bai and Saranadasa, 1996.
    """
    size, centre = len(recent), recent.mean(0)
    gap = float((centre - earlier.total / earlier.count).square().sum())
    centred = recent - centre
    products = centred @ centred.T / (size - 1)
    variance = max(float(products.trace()), 1e-12)
    # Of the covariance's eigenvalues, the sum of squares.
    squares = max(float(products.square().sum()) - variance**2 / (size - 1), variance**2 / 1e4)
    # Images that come in runs count as fewer.
    alike = float(products.triu(1).tril(_LAGS).sum()) / variance
    scale = (1 / size + 1 / earlier.count) * (1 + 2 * max(0.0, alike))
    excess = max(0.0, gap - scale * variance)
    return math.sqrt(excess / variance), excess / (scale * math.sqrt(2 * squares))
