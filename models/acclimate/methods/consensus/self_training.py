"""Finds the classes' clusters: fit the rows' beliefs from generic features, sharpen, and repeat."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from torch import Tensor
from torch.nn.functional import normalize

from acclimate.bank.geometry import multiply
from acclimate.methods.consensus.constants import Constants
from acclimate.methods.consensus.ridge import Ridge


@dataclass(frozen=True)
class Beliefs:
    """What some rows bring to a fit."""

    features: Tensor
    evidence: Tensor
    """[rows, classes], log-probabilities from the ensemble."""


@dataclass(frozen=True)
class Round:
    class_weights: Tensor
    weights: Tensor
    intercept: Tensor


@dataclass(frozen=True)
class Fit:
    ridge: Ridge
    rounds: list[Round]
    constants: Constants

    @classmethod
    def train(
        cls, rows: Beliefs, window: int, balance: float, constants: Constants
    ) -> tuple[Self, Tensor]:
        """Classes are evened out over the last `window` rows. Also returns the rows' scores."""
        ridge, inputs = Ridge.prepare(rows.features, constants.ridge)
        rounds = []

        def regress(_: int, targets: Tensor) -> Tensor:
            class_weights = (targets[-window:].mean(0) + constants.rare_share) ** -balance
            weights, intercept = ridge.solve(inputs, normalize(targets * class_weights, p=1))
            rounds.append(Round(class_weights, weights, intercept))
            return multiply(inputs, weights).add_(intercept)

        scores, _ = _iterate(rows, regress, constants)
        return cls(ridge, rounds, constants), scores

    def score(self, rows: Beliefs, is_new: Tensor) -> tuple[Tensor, Tensor]:
        """Scores [rows, classes], and how clearly each row is in a cluster: its best fitted value.

        The rows that `is_new` marks count as if they had been in the fit.
        """
        inputs = self.ridge.embed(rows.features)
        gain = self.ridge.gain(inputs, is_new)

        def regress(number: int, targets: Tensor) -> Tensor:
            trained = self.rounds[number]
            fitted = trained.intercept.addmm(inputs, trained.weights)
            return fitted.addmm(gain, normalize(targets * trained.class_weights, p=1) - fitted)

        return _iterate(rows, regress, self.constants)


def _iterate(
    rows: Beliefs, regress: Callable[[int, Tensor], Tensor], constants: Constants
) -> tuple[Tensor, Tensor]:
    classes = rows.evidence.shape[1]
    floor = constants.floor + 1.15 / classes
    logits = rows.evidence
    for number in range(constants.rounds):
        # The clamp keeps denormal numbers, which are very slow, out of the matrix products.
        fitted = (
            regress(number, logits.softmax(1).clamp_min_(1e-12)).clamp_min_(0).add_(floor).log_()
        )
        logits = rows.evidence.add(fitted, alpha=constants.sharpness)
    membership = fitted.amax(1).exp() - floor
    return constants.fit_weight * fitted + constants.evidence_weight * rows.evidence, membership
