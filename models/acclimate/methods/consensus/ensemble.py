"""Joins the predictors that a stream has been found to gain from into one set of logits."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from acclimate.bank.views import BankView


@dataclass(frozen=True, kw_only=True)
class Ensemble:
    """By default, the frozen model alone."""

    since: int = 0
    """The bank's clock. Earlier rows are of another domain, and keep the frozen model's logits."""
    probe_checksum: float = 0.0
    """Tells references apart: a stored stream may be opened with another one, or with none."""
    is_renormalised: bool = False
    """Whether the renormalised model stands in for the frozen one."""
    scale: float = 1.0
    """Of the model's logits, so that a model that is too sure does not drown out the rest."""
    has_probe: bool = False
    is_balanced: bool = False
    """Whether the stream has been found to hold all the classes."""
    wants_renormalised: bool = False
    """Whether the renormalised model is in use, or may well come to be."""
    offset: Tensor | None = None
    """[the reference's classes]: the part of their logits that is owed to the shift."""

    @classmethod
    def start(cls, bank: BankView) -> Self:
        probe = bank.probe
        return cls(since=bank.changed_at, probe_checksum=probe.checksum if probe else 0.0)

    def suits(self, bank: BankView) -> bool:
        now = self.start(bank)
        return (self.since, self.probe_checksum) == (now.since, now.probe_checksum)

    def predict(self, bank: BankView, rows: Tensor) -> Tensor:
        frozen = bank.logits[rows]
        probe = bank.probe if self.has_probe else None
        if not (self.is_renormalised or probe):
            return frozen
        logits = frozen
        if self.is_renormalised and bank.is_renormalised:
            renormalised = bank.renormalised_logits[rows]
            logits = torch.where(renormalised.isnan(), frozen, renormalised)
        logits = self.scale * logits
        if probe:
            known = logits[:, probe.classes]
            joined = known + probe.predict(bank.generic_features[rows])
            if self.offset is not None:
                joined -= self.offset
            # The probe only moves probability among the classes that it knows.
            logits[:, probe.classes] = joined.log_softmax(1) + known.logsumexp(1, keepdim=True)
        return logits.where(bank.arrival[rows, None] >= self.since, frozen)
