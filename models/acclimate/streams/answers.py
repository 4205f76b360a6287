"""From a batch's class probabilities to predictions."""

from dataclasses import dataclass

import torch
from torch import Tensor

from acclimate.classifiers.labels import Labels
from acclimate.engines.encoder import Encoded
from acclimate.types import ClassScore, Neighbour, Prediction


@dataclass(frozen=True)
class Answers:
    probabilities: Tensor
    """[batch, classes]"""
    neighbours: list[list[Neighbour] | None]


def build_predictions(
    batch: Encoded, answers: Answers, labels: Labels, *, top_k: int, shadow: bool
) -> list[Prediction]:
    own, probabilities = batch.logits.softmax(1), answers.probabilities
    if batch.scores is not None:
        is_untouched = probabilities.isclose(own, atol=1e-6).all(1, keepdim=True)
        own, probabilities = batch.scores, batch.scores.where(is_untouched, probabilities)
    sources = _rank(own, labels, top_k if shadow else 1)
    adapted = _rank(probabilities, labels, 1 if shadow else top_k)
    return [
        Prediction(
            id=id_,
            **vars(top[0]),
            top=top,
            source=sources[at][0],
            adapted=adapted[at][0],
            shadow=shadow,
            neighbours=answers.neighbours[at],
        )
        for at, (id_, top) in enumerate(zip(batch.ids, sources if shadow else adapted, strict=True))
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
