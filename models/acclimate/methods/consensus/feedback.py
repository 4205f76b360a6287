"""What the labels given as feedback say about other rows."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor
from torch.nn.functional import normalize

from acclimate.bank import BankView
from acclimate.bank.geometry import affinity

# Powers of the affinity: a hint covers a class's cluster, an override only close look-alikes.
_HINT_POWER = 3
_OVERRIDE_POWER = 5
_FAINTEST_HINT = 0.08


@dataclass(frozen=True)
class LabelledRows:
    bank: BankView
    rows: Tensor
    centre: Tensor

    @classmethod
    def find(cls, bank: BankView, centre: Tensor) -> Self | None:
        rows = bank.is_labelled.nonzero().flatten()
        return cls(bank, rows, centre) if len(rows) else None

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
