"""No adaptation: the source model's own answer."""

from torch import Tensor

from acclimate.methods import Method


class Source(Method):
    def label(self, rows: Tensor) -> Tensor:
        return self.bank.probabilities[rows]
