"""What the labels given as feedback say about other rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from acclimate.bank import BankView
from acclimate.bank.geometry import affinity
from acclimate.methods.consensus.constants import Constants
from acclimate.methods.consensus.ensemble import Ensemble

# Powers of the affinity: a hint covers a class's cluster, an override only close look-alikes.
_HINT_POWER = 3
_OVERRIDE_POWER = 5
_FAINTEST_HINT = 0.08
# Of a class's probability. The regression can overshoot below zero.
_LEAST_KEPT = 0.05


@dataclass(frozen=True)
class LabelledRows:
    bank: BankView
    rows: Tensor
    centre: Tensor
    ensemble: Ensemble
    constants: Constants

    @classmethod
    def find(
        cls, bank: BankView, centre: Tensor, ensemble: Ensemble, constants: Constants
    ) -> Self | None:
        rows = bank.is_labelled.nonzero().flatten()
        return cls(bank, rows, centre, ensemble, constants) if len(rows) else None

    def correct(self, rows: Tensor, logits: Tensor) -> Tensor:
        """The ensemble's logits, corrected by a Gaussian process on its errors at the labels.

        Where the ensemble has the labels right, nothing changes.
        """
        answers = logits.softmax(1)
        corrected = answers + self._compare(rows, answers) @ self._residual_weights
        return corrected.maximum(_LEAST_KEPT * answers).clamp_min_(1e-30).log_()

    @cached_property
    def _answers(self) -> Tensor:
        return self.ensemble.predict(self.bank, self.rows).softmax(1)

    @cached_property
    def _residual_weights(self) -> Tensor:
        """[labelled rows, classes]"""
        kernel = self._compare(self.rows, self._answers)
        kernel.diagonal().add_(1)
        residuals = one_hot(self.bank.label[self.rows], self._answers.shape[1]) - self._answers
        return torch.cholesky_solve(residuals, torch.linalg.cholesky(kernel))

    def _compare(self, rows: Tensor, answers: Tensor) -> Tensor:
        """The kernel, [rows, labelled rows]."""
        features, constants = self.bank.generic_features, self.constants
        first, second = (normalize(features[each] - self.centre) for each in (rows, self.rows))
        alike = constants.answer_kernel * answers @ self._answers.T
        return alike.addmm_(first, second.T, alpha=constants.feature_kernel)

    def reach(self, rows: Tensor, power: int = _HINT_POWER) -> Tensor:
        """[rows, labelled rows]"""
        features = self.bank.generic_features
        return affinity(features[rows], features[self.rows], self.centre) ** power

    def hint(self, rows: Tensor) -> Tensor:
        """[rows, classes], in logits."""
        return (self._tally(self.reach(rows)) / _FAINTEST_HINT).log1p()

    def override(self, rows: Tensor, answers: Tensor) -> Tensor:
        """The nearer an image is to a labelled one, the more it takes that label, come what may."""
        reach = self.reach(rows, _OVERRIDE_POWER)
        answers = answers.lerp(normalize(self._tally(reach), p=1), reach.amax(1, keepdim=True))
        return self.bank.apply_labels(rows, answers)

    def _tally(self, weights: Tensor) -> Tensor:
        """[rows, labelled rows] to [rows, classes]."""
        totals = weights.new_zeros(len(weights), self.bank.logits.shape[1])
        return totals.index_add_(1, self.bank.label[self.rows], weights)
