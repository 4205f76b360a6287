"""One flow of related images, with its own bank and method."""

from dataclasses import dataclass

import torch
from torch import Tensor

from acclimate.bank import Bank
from acclimate.encoder import Encoded
from acclimate.methods import create_method
from acclimate.search import Search

# Bounds the memory that a method needs for one call.
_LARGEST_STEP = 256


@dataclass(frozen=True)
class StreamInfo:
    name: str
    method: str
    bank_size: int
    bank_capacity: int
    images: int
    changed: int
    """Answers that differed from the source model's."""


class Stream:
    def __init__(self, name: str, *, method: str, bank_capacity: int, search: Search) -> None:
        self.name = name
        self.bank = Bank(bank_capacity)
        self._search = search
        self._images = self._changed = 0
        self.use_method(method)

    def use_method(self, name: str) -> None:
        self._method = create_method(name, self.bank, self._search)
        self._method_name = name

    def describe(self) -> StreamInfo:
        sizes = len(self.bank), self.bank.capacity
        return StreamInfo(self.name, self._method_name, *sizes, self._images, self._changed)

    def label(self, batch: Encoded) -> Tensor:
        """Stores the batch and returns its class probabilities, [batch, classes]."""
        answers = batch.logits.softmax(1)
        source_classes = answers.argmax(1)
        # An image with a non-finite feature is not stored, and keeps the source's answer.
        parts = torch.cat([answers, batch.source_features, batch.generic_features], dim=1)
        usable = parts.isfinite().all(1).nonzero().flatten().tolist()
        step = min(_LARGEST_STEP, self.bank.capacity)
        for start in range(0, len(usable), step):
            positions = usable[start : start + step]
            answers[positions] = self._method.label(self.bank.add(batch.select(positions)))
        self._images += len(batch)
        self._changed += int((answers.argmax(1) != source_classes).sum())
        return answers
