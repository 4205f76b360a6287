"""Methods turn a bank into predictions. Each is registered in `acclimate.options.METHODS`."""

import pkgutil
from abc import ABC, abstractmethod

from torch import Tensor

from acclimate.bank import Bank
from acclimate.options import METHODS, check_choice
from acclimate.search import Search


class Method(ABC):
    """One instance serves one stream."""

    def __init__(self, bank: Bank, search: Search) -> None:
        self.bank = bank
        self.search = search

    @abstractmethod
    def label(self, rows: Tensor) -> Tensor:
        """The bank rows of one batch, [batch], to class probabilities, [batch, classes]."""

    @abstractmethod
    def explain(self, rows: Tensor) -> Tensor:
        """For the batch just labelled, each bank row's say in each answer: [batch, rows], >= 0."""


def create_method(name: str, bank: Bank, search: Search) -> Method:
    method: type[Method] = pkgutil.resolve_name(METHODS[check_choice("method", name, METHODS)])
    return method(bank, search)
