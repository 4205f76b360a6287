"""A model that the caller runs. Its scores come with each image."""

import hashlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from acclimate.classifiers.black_box import BlackBox
from acclimate.classifiers.outputs import pair_logit
from acclimate.errors import ScoresError

# Scores may have been rounded on the way.
_SUM_TOLERANCE, _LEAST_PROBABILITY = 0.03, 1e-6
_LARGEST_LOGIT = 1e6


class ExternalModel(BlackBox):
    runtime = "the caller's scores"

    def __init__(self, classes: int) -> None:
        super().__init__(hashlib.sha256(f"external {classes}".encode()).digest())


def read_given_scores(logits: Any, probabilities: Any, images: int, classes: int) -> Tensor:
    """To logits [images, classes]. With two classes, one number may stand for the second."""
    if (logits is None) == (probabilities is None):
        raise ScoresError(
            "The model is external: send either its logits or its probabilities with the images."
        )
    if logits is not None:
        scores = _read_table("logits", logits, images, classes)
        is_soft = ((scores > 0) & (scores < 1)).any() and (scores >= 0).all()
        if is_soft and ((scores.sum(1) - 1).abs() < 1e-5).all():
            raise ScoresError("These logits are probabilities: send them as probabilities.")
        return pair_logit(scores)
    scores = _read_table("probabilities", probabilities, images, classes)
    scores = torch.cat([1 - scores, scores], 1) if scores.shape[1] == 1 else scores
    is_wrong = (scores < 0).any(1) | ((scores.sum(1) - 1).abs() > _SUM_TOLERANCE)
    if is_wrong.any():
        raise ScoresError(
            f"The probabilities of image {int(is_wrong.nonzero()[0])} must lie from 0 to 1, and "
            "sum to 1: send one for every class, or send logits."
        )
    return scores.where(scores > 0, min(_LEAST_PROBABILITY, float(scores[scores > 0].min()))).log()


def _read_table(name: str, given: Any, images: int, classes: int) -> Tensor:
    shape = f"{name} needs a list of {classes} numbers for each of the {images} images"
    try:
        table = np.asarray(given.detach().cpu().double() if isinstance(given, Tensor) else given)
    except TypeError, ValueError, RuntimeError:
        raise ScoresError(f"{shape}, and its lists differ in length.") from None
    if table.dtype.kind not in "iuf":
        raise ScoresError(f"{shape}, and holds something else.")
    if table.ndim < 2:
        table = table.reshape((1, -1) if images == 1 else (-1, 1))
    if table.shape != (images, classes) and (table.shape, classes) != ((images, 1), 2):
        raise ScoresError(f"{shape}, and has the shape {list(np.shape(table))}.")
    if not (np.abs(table) < _LARGEST_LOGIT).all():
        raise ScoresError(f"{name} must be finite, and under {_LARGEST_LOGIT:g}.")
    return torch.tensor(table, dtype=torch.float32)
