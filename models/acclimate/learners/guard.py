"""Judges a learner with no labels, by the second opinion of `consensus` on the frozen model.

An image's *advantage* is how much likelier that opinion finds the learner's class than a rival's.
A step is compared with the frozen model, and the record with the stream's answers.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from acclimate.learners.losses import entropy

SECOND_OPINION = "consensus"
ROLLBACK_REASONS = ("non_finite", "collapse", "disagreement", "out_of_memory")

_REMEMBERED = 128
_LATEST = 32
_COLLAPSED_VARIETY = 0.5


@dataclass(frozen=True)
class Comparison:
    """Three views of the same images, each [batch, classes]."""

    learned: Tensor
    rival: Tensor
    opinion: Tensor

    @property
    def advantages(self) -> Tensor:
        classes = torch.stack([self.learned.argmax(1), self.rival.argmax(1)], dim=1)
        chances = self.opinion.gather(1, classes)
        return chances[:, 0] - chances[:, 1]


def find_harm(step: Comparison, weights: list[Tensor]) -> str | None:
    """Why a step must be undone, as one of ROLLBACK_REASONS."""
    if not torch.stack([each.sum().isfinite() for each in (step.learned, *weights)]).all():
        return "non_finite"
    if _variety(step.learned) < _COLLAPSED_VARIETY * min(map(_variety, (step.rival, step.opinion))):
        return "collapse"
    if _is_clearly_over(-step.advantages, 0.1, standard_errors=2):
        return "disagreement"
    return None


class Record:
    """A learner's latest advantages. It answers only while they show a gain."""

    def __init__(self, advantages: Tensor | None = None) -> None:
        self.advantages = torch.zeros(_REMEMBERED) if advantages is None else advantages.cpu()

    def add(self, comparison: Comparison) -> None:
        self.advantages = torch.cat([self.advantages, comparison.advantages.cpu()])[-_REMEMBERED:]

    @property
    def shows_gain(self) -> bool:
        lately = bool(self.advantages[-_LATEST:].sum() >= 0)
        return lately and _is_clearly_over(self.advantages, 0.01, standard_errors=1)


def _is_clearly_over(values: Tensor, least_mean: float, *, standard_errors: float) -> bool:
    chance = standard_errors * float(values.norm())
    return float(values.sum()) > max(chance, least_mean * len(values))


def _variety(scores: Tensor) -> float:
    """The effective number of classes among the answers."""
    return float(entropy(scores.argmax(1).bincount() / len(scores)).exp())
