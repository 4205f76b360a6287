"""No adaptation: the source model's own answer."""

from torch import Tensor

from acclimate.methods import Method


class Source(Method):
    def predict(self, rows: Tensor) -> Tensor:
        return self.bank.logits[rows].softmax(1)

    def explain(self, rows: Tensor) -> Tensor:
        return self.bank.logits.new_zeros(len(rows), len(self.bank))

    @property
    def can_be_imitated(self) -> bool:
        return True
