"""Where a class tends to come several times in a row, an image leans on similar ones before it."""

import math
from dataclasses import dataclass
from typing import Self

from torch import Tensor

CONTEXT_ROWS = 24

_DECAY_ROWS = 4
_FAINTEST_CONTEXT = 0.015


@dataclass(frozen=True)
class Runs:
    chance: float
    """How often any two rows of the window have the same class."""
    repeats: float
    """How often two rows in a row do, less the margin of error."""

    @classmethod
    def find(cls, classes: Tensor) -> Self | None:
        """`classes` is in order of arrival. A shuffled stream has no runs."""
        chance = float((classes.bincount() / len(classes)).square().sum())
        repeats = _share_of_repeats(classes) - 2 * (1 - chance) / math.sqrt(len(classes))
        return cls(chance, repeats) if repeats > chance else None

    def lean(self, scores: Tensor, affinities: Tensor, is_near_duplicate: Tensor) -> Tensor:
        """What to add to `scores`, whose rows are in order of arrival and end with the newest."""
        # The newest rows have a veto, for a stream whose runs have just ended.
        lately = _share_of_repeats(scores[~is_near_duplicate][-CONTEXT_ROWS:].argmax(1))
        strength = max(0.0, min(self.repeats, lately + 0.15) - self.chance) / (1.02 - self.chance)
        position = (~is_near_duplicate).cumsum(0)
        lags = (position[:, None] - position).clamp_min(0)
        weights = (
            (-lags / _DECAY_ROWS).exp()
            * ((lags > 0) & ~is_near_duplicate)
            * affinities
            / _DECAY_ROWS
        )
        context = weights @ (2 * scores).softmax(1).clamp_min(1e-12)
        return strength * (context / _FAINTEST_CONTEXT).log1p()


def _share_of_repeats(classes: Tensor) -> float:
    return float((classes[1:] == classes[:-1]).sum()) / max(1, len(classes) - 1)
