"""Methods turn a bank into predictions. Each is registered in `acclimate.options.METHODS`."""

import pkgutil
from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from acclimate.bank import Bank
from acclimate.bank.search import Search
from acclimate.options import METHODS, check_choice


class Method(ABC):
    """One instance serves one stream."""

    def __init__(self, bank: Bank, search: Search) -> None:
        self.bank = bank
        self.search = search

    @abstractmethod
    def predict(self, rows: Tensor) -> Tensor:
        """The bank rows of one batch, [batch], to class probabilities, [batch, classes]."""

    @abstractmethod
    def explain(self, rows: Tensor) -> Tensor:
        """For the batch just labelled, each bank row's say in each answer: [batch, rows], >= 0."""

    def count_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.save()[1].values())

    def save(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """What it remembers beside the bank: notes fit for JSON, which change whenever the tensors
        do, and tensors. After a crash, `load` may get a state that is older than the bank.
        """
        return {}, {}

    def load(self, notes: dict[str, Any], tensors: dict[str, Tensor]) -> None:  # noqa: B027
        """Takes back what `save` gave."""


def create_method(name: str, bank: Bank, search: Search) -> Method:
    method: type[Method] = pkgutil.resolve_name(METHODS[check_choice("method", name, METHODS)])
    return method(bank, search)
