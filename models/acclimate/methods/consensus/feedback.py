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
    clock: int
    """The bank's, at the refit."""

    @classmethod
    def find(
        cls, bank: BankView, centre: Tensor, ensemble: Ensemble, constants: Constants, clock: int
    ) -> Self | None:
        rows = bank.is_labelled.nonzero().flatten()
        return cls(bank, rows, centre, ensemble, constants, clock) if len(rows) else None

    def correct(self, rows: Tensor, logits: Tensor) -> Tensor:
        """The ensemble's logits, corrected by a Gaussian process on its errors at the labels.

        Where the ensemble has the labels right, nothing changes.
        """
        answers = logits.softmax(1)
        residuals = self._compare(self._embed(rows), answers) @ self._residual_weights
        ratio = 1 + residuals / (answers + self.constants.residual_floor)
        return logits + ratio.clamp_min_(_LEAST_KEPT).log_()

    @cached_property
    def _points(self) -> tuple[Tensor, Tensor]:
        """The features and answers that the process is fitted on, with the labelled rows first."""
        rows = torch.cat([self.rows, self._presume_right()])
        return self._embed(rows), self.ensemble.predict(self.bank, rows).softmax(1)

    def _presume_right(self) -> Tensor:
        """Labels that are all corrections would say that the ensemble is always wrong. Then some
        rows that nobody corrected stand for its right answers.
        """
        bank, (low, high) = self.bank, self.constants.correction_range
        share = (float(bank.is_corrected[self.rows].float().mean()) - low) / (high - low)
        wanted = round(self.constants.presumed_right * len(self.rows) * min(1, max(0, share)))
        is_open = ~(bank.is_labelled | bank.is_near_duplicate) & (bank.arrival < self.clock)
        rows = is_open.nonzero().flatten()
        count = min(wanted, len(rows))
        return rows[torch.arange(count, device=rows.device) * len(rows) // max(1, count)]

    @cached_property
    def _residual_weights(self) -> Tensor:
        """[points, classes]"""
        features, answers = self._points
        kernel = self._compare(features, answers)
        kernel.diagonal().add_(1)
        residuals, count = torch.zeros_like(answers), len(self.rows)
        residuals[:count] = one_hot(self.bank.label[self.rows], answers.shape[1]) - answers[:count]
        return torch.cholesky_solve(residuals, torch.linalg.cholesky(kernel))

    def _embed(self, rows: Tensor) -> Tensor:
        return normalize(self.bank.generic_features[rows] - self.centre)

    def _compare(self, features: Tensor, answers: Tensor) -> Tensor:
        """The kernel, [rows, points]."""
        alike = self.constants.answer_kernel * answers @ self._points[1].T
        return alike.addmm_(features, self._points[0].T, alpha=self.constants.feature_kernel)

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
