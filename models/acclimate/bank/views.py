"""Other readings of a bank, for a method that need not know the difference."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from acclimate.bank import LEARNED, UNLABELLED, Bank, Column
from acclimate.bank.probe import Probe


class _View:
    def __init__(self, bank: BankView) -> None:
        self._bank = bank

    def __len__(self) -> int:
        return len(self._bank)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._bank, name)


class LearnedView(_View):
    """With a learner's outputs in the place of the frozen model's."""

    logits = Column(LEARNED["logits"])
    source_features = Column(LEARNED["source_features"])


class ClassView(_View):
    """As if the model had only these classes, numbered from 0."""

    apply_labels = Bank.apply_labels

    def __init__(self, bank: BankView, classes: Sequence[int]) -> None:
        super().__init__(bank)
        self._classes = classes

    @property
    def logits(self) -> Tensor:
        return self._bank.logits[:, self._index]

    @property
    def renormalised_logits(self) -> Tensor:
        return self._bank.renormalised_logits[:, self._index]

    @property
    def label(self) -> Tensor:
        is_known, position = (self._bank.label[:, None] == self._index).max(1)
        return position.where(is_known, UNLABELLED)

    @property
    def is_labelled(self) -> Tensor:
        return torch.isin(self._bank.label, self._index)

    @cached_property
    def probe(self) -> Probe | None:
        return self._bank.probe and self._bank.probe.restrict(self._index)

    @cached_property
    def _index(self) -> Tensor:
        return self._bank.arrival.new_tensor(self._classes)


type BankView = Bank | LearnedView | ClassView
