"""Methods turn a bank into predictions. Each is registered in `acclimate.options.METHODS`."""

import pkgutil
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from torch import Tensor

from acclimate.bank import State
from acclimate.bank.search import Search
from acclimate.bank.views import BankView
from acclimate.options import METHODS


class Method(ABC):
    """One instance serves one stream."""

    sharpens: ClassVar[bool] = False
    """Whether it makes any cluster look certain, so that unfamiliar images need a limit."""
    needs_source_features: ClassVar[bool]
    reads_renormalised: ClassVar[bool] = False
    """Whether it can use the bank's `renormalised_logits`, which cost a second forward pass."""

    def __init_subclass__(cls, *, needs_source_features: bool = False) -> None:
        # Not inherited, since a subclass may search other features than its base.
        cls.needs_source_features = needs_source_features

    def __init__(self, bank: BankView, search: Search) -> None:
        self.bank = bank
        self.search = search
        self.is_in_sequence = True
        """Whether the rows that it is asked about came right after the bank's others."""

    @abstractmethod
    def predict(self, rows: Tensor) -> Tensor:
        """The bank rows of one batch, [batch], to class probabilities, [batch, classes]."""

    @abstractmethod
    def explain(self, rows: Tensor) -> Tensor:
        """For the batch just predicted, each bank row's say in each answer: [batch, rows], >= 0."""

    @property
    def wants_renormalised(self) -> bool:
        """Whether they are worth that cost for the images to come."""
        return False

    @property
    def trust(self) -> float:
        """From 0 to 1: how far its latest answers rest on clusters that it has found reason to
        trust. Such confidences are about as often right as they claim, and so estimate accuracy.
        """
        return 0.0

    @property
    def can_be_imitated(self) -> bool:
        """Whether it needs only a sample of the images, and answers each whatever came before."""
        return False

    @property
    def is_behind(self) -> bool:
        """Whether `predict` has put off work for `catch_up`."""
        return False

    def catch_up(self) -> None:  # noqa: B027
        """Does that work. A server calls it once the reply is on its way."""

    def list_predictors(self) -> list[str]:
        """What its latest answers came from, beside the bank."""
        return ["source"]

    def count_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.save()[1].values())

    def save(self) -> State:
        """What it remembers beside the bank: notes fit for JSON, which change whenever the tensors
        do, and tensors. After a crash, `load` may get a state that is older than the bank.
        """
        return {}, {}

    def load(self, notes: dict[str, Any], tensors: dict[str, Tensor]) -> None:  # noqa: B027
        """Takes back what `save` gave."""


def find_method(name: str) -> type[Method]:
    method: type[Method] = pkgutil.resolve_name(METHODS[name])
    return method
