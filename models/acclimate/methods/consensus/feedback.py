"""What the labels given as feedback say about other rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from acclimate.bank.geometry import affinity
from acclimate.bank.views import BankView
from acclimate.methods.consensus.constants import Constants
from acclimate.methods.consensus.ensemble import Ensemble

_REACH_POWER = 5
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
        residuals = self._compare(rows, answers) @ self._residual_weights
        ratio = 1 + residuals / (answers + self.constants.residual_floor)
        return logits + ratio.clamp_min_(_LEAST_KEPT).log_()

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

    def reach(self, rows: Tensor) -> Tensor:
        """[rows, labelled rows]: near 1 for a close look-alike, and near 0 for the rest."""
        features = self.bank.generic_features
        return affinity(features[rows], features[self.rows], self.centre) ** _REACH_POWER

    def override(self, rows: Tensor, answers: Tensor) -> Tensor:
        """The nearer an image is to a labelled one, the more it takes that label, come what may."""
        reach = self.reach(rows)
        votes = torch.zeros_like(answers).index_add_(1, self.bank.label[self.rows], reach)
        answers = answers.lerp(normalize(votes, p=1), reach.amax(1, keepdim=True))
        return self.bank.apply_labels(rows, answers)
