"""One flow of related images, with its own bank and method."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from acclimate.bank import Bank
from acclimate.encoder import Encoded
from acclimate.methods import create_method
from acclimate.predictions import Answers, Neighbour
from acclimate.search import Search

# Bounds the memory that a method needs for one call.
_LARGEST_STEP = 256
_NEIGHBOURS_SHOWN = 10


@dataclass(frozen=True)
class StreamInfo:
    name: str
    method: str
    bank_size: int
    bank_capacity: int
    labels: int
    """Images labelled through feedback."""
    images: int
    changed: int
    """Answers that differed from the source model's."""


class Stream:
    def __init__(self, name: str, *, method: str, bank_capacity: int, search: Search) -> None:
        self.name = name
        self.bank = Bank(bank_capacity)
        self._search = search
        self._images = self._changed = 0
        self._method, self._method_name = create_method(method, self.bank, search), method

    def use_method(self, name: str) -> None:
        if name != self._method_name:
            self._method, self._method_name = create_method(name, self.bank, self._search), name

    def describe(self) -> StreamInfo:
        sizes = len(self.bank), self.bank.capacity, self.bank.label_count
        return StreamInfo(self.name, self._method_name, *sizes, self._images, self._changed)

    def answer(self, batch: Encoded, *, explain: bool = False) -> Answers:
        """Stores the batch, and answers it."""
        neighbours: list[list[Neighbour] | None] = [[] if explain else None for _ in batch.ids]
        answers = batch.logits.softmax(1)
        source_classes = answers.argmax(1)
        # An image with a non-finite feature is not stored, and keeps the source's answer.
        parts = torch.cat([answers, batch.source_features, batch.generic_features], dim=1)
        usable = parts.isfinite().all(1).nonzero().flatten().tolist()
        step = min(_LARGEST_STEP, self.bank.largest_batch)
        for start in range(0, len(usable), step):
            positions = usable[start : start + step]
            rows = self.bank.add(batch.select(positions))
            answers[positions] = self._method.label(rows)
            self.bank.note_answers(rows, answers[positions])
            if explain:
                for position, found in zip(positions, self._explain(rows), strict=True):
                    neighbours[position] = found
        self._images += len(batch)
        self._changed += int((answers.argmax(1) != source_classes).sum())
        return Answers(answers, neighbours)

    def _explain(self, rows: Tensor) -> list[list[Neighbour]]:
        say, found = self._method.explain(rows).topk(min(_NEIGHBOURS_SHOWN, len(self.bank)))
        return [
            [
                Neighbour(self.bank.ids[row], weight)
                for weight, row in zip(*pair, strict=True)
                if weight
            ]
            for pair in zip(normalize(say, p=1).tolist(), found.tolist(), strict=True)
        ]
