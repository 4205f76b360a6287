"""From a batch's class probabilities to predictions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from acclimate.classifiers.labels import Labels
from acclimate.engines.encoder import Encoded
from acclimate.types import ClassScore, Neighbour, Prediction

_NEIGHBOURS_SHOWN = 10


@dataclass(frozen=True)
class Answers:
    probabilities: Tensor
    """[batch, classes]"""
    neighbours: list[list[Neighbour] | None]
    unfamiliar: Tensor
    merits: Tensor
    """[batch, classes]: what ranks them. Costs count here, and a limit on confidence does not."""

    @property
    def classes(self) -> Tensor:
        return self.merits.argmax(1)

    def select(self, positions: list[int]) -> Self:
        neighbours = [self.neighbours[at] for at in positions]
        chosen = self.probabilities[positions], neighbours, self.unfamiliar[positions]
        return type(self)(*chosen, self.merits[positions])


def list_neighbours(say: Tensor, ids: Sequence[str]) -> list[list[Neighbour]]:
    """`say` is [batch, rows], from a method's `explain`."""
    say, found = say.topk(min(_NEIGHBOURS_SHOWN, len(ids)))
    return [
        [Neighbour(ids[row], weight) for weight, row in zip(*pair, strict=True) if weight]
        for pair in zip(normalize(say, p=1).tolist(), found.tolist(), strict=True)
    ]


def build_predictions(
    batch: Encoded, answers: Answers, labels: Labels, *, top_k: int, shadow: bool
) -> list[Prediction]:
    own, probabilities = batch.logits.softmax(1), answers.probabilities
    if batch.scores is not None:
        is_untouched = probabilities.isclose(own, atol=1e-6).all(1, keepdim=True)
        own, probabilities = batch.scores, batch.scores.where(is_untouched, probabilities)
    sources = _rank(own, own, labels, top_k)
    adapted = _rank(probabilities, answers.merits, labels, top_k)
    names = batch.names
    unfamiliar = answers.unfamiliar.tolist()
    return [
        Prediction(
            id=id_,
            name=names[at],
            label=top[0].label,
            class_index=top[0].class_index,
            confidence=top[0].confidence,
            top=top,
            source=replace(sources[at][0], top=sources[at]),
            adapted=replace(adapted[at][0], top=adapted[at]),
            shadow=shadow,
            neighbours=answers.neighbours[at],
            unfamiliar=round(unfamiliar[at], 4),
        )
        for at, (id_, top) in enumerate(zip(batch.ids, sources if shadow else adapted, strict=True))
    ]


def _rank(probabilities: Tensor, merits: Tensor, labels: Labels, k: int) -> list[list[ClassScore]]:
    if k == 1:
        classes = merits.argmax(1, keepdim=True)
    else:
        # bf16 logits do tie. Unlike topk, a stable sort settles ties as argmax does.
        classes = torch.sort(merits, dim=1, descending=True, stable=True).indices[:, :k]
    confidences = probabilities.gather(1, classes)
    return [
        [ClassScore(labels.names[index], index, value) for index, value in zip(*row, strict=True)]
        for row in zip(classes.tolist(), confidences.tolist(), strict=True)
    ]
