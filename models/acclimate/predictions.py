"""What a caller gets back for each image."""

from dataclasses import dataclass

import torch
from torch import Tensor

from acclimate.encoder import Encoded
from acclimate.labels import Labels


@dataclass(frozen=True)
class ClassScore:
    label: str
    class_index: int
    confidence: float


@dataclass(frozen=True)
class Neighbour:
    id: str
    weight: float


@dataclass(frozen=True)
class Prediction:
    id: str
    label: str
    class_index: int
    confidence: float
    top: list[ClassScore]
    source: ClassScore
    """What the unadapted model said."""
    neighbours: list[Neighbour] | None = None
    """With `explain`: the stored images that weighed most in the answer."""

    @property
    def changed(self) -> bool:
        return self.class_index != self.source.class_index


@dataclass(frozen=True)
class Answers:
    probabilities: Tensor
    """[batch, classes]"""
    neighbours: list[list[Neighbour] | None]


def build_predictions(
    batch: Encoded, answers: Answers, labels: Labels, top_k: int
) -> list[Prediction]:
    tops = _rank(answers.probabilities, labels, top_k)
    sources = _rank(batch.logits.softmax(1), labels, 1)
    return [
        Prediction(
            id_, top[0].label, top[0].class_index, top[0].confidence, top, source, neighbours
        )
        for id_, top, (source,), neighbours in zip(
            batch.ids, tops, sources, answers.neighbours, strict=True
        )
    ]


def _rank(probabilities: Tensor, labels: Labels, k: int) -> list[list[ClassScore]]:
    if k == 1:
        confidences, classes = probabilities.max(1, keepdim=True)
    else:
        # bf16 logits do tie. Unlike topk, a stable sort settles ties as max does.
        confidences, classes = torch.sort(probabilities, dim=1, descending=True, stable=True)
    return [
        [ClassScore(labels.names[index], index, value) for index, value in zip(*row, strict=True)]
        for row in zip(classes[:, :k].tolist(), confidences[:, :k].tolist(), strict=True)
    ]
