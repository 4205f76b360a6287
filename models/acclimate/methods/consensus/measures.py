"""What can be told of a predictor from its logits [rows, classes], with no labels."""

import math

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from acclimate.bank.geometry import multiply

_TINY = 1e-4


def measure_spread(logits: Tensor) -> float:
    """How much the logits differ from image to image."""
    return max(float(_centre(logits).norm(dim=1).mean()), _TINY)


def measure_evenness(logits: Tensor) -> float:
    """The entropy of the answers' class mix: 0 for one class, 1 for equal shares."""
    shares = logits.argmax(1).bincount() / len(logits)
    return float(torch.special.entr(shares).sum()) / math.log(logits.shape[1])


def measure_separation(logits: Tensor) -> float:
    """The share of the logits' variance that lies between the answered classes."""
    centred, members = _centre(logits), one_hot(logits.argmax(1)).float()
    between = ((members.T @ centred).square().sum(1) / members.sum(0).clamp_min(1)).sum()
    return float(between / centred.square().sum().clamp_min(_TINY))


def measure_change(logits: Tensor, frozen: Tensor) -> float:
    return float((logits.argmax(1) != frozen.argmax(1)).float().mean())


def measure_agreement(logits: Tensor, features: Tensor) -> float:
    """How well a ridge regression on generic features recovers each answer from the others.

    It grows with Cohen's kappa, and with the number of classes, since chance splits of one class
    are easier to recover when they are few.
    """
    centred = features - features.mean(0)
    gram = multiply(centred, centred.T)
    gram /= gram.diagonal().mean().clamp_min(1e-12)
    gram.diagonal().add_(1)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram))
    answers = one_hot(logits.argmax(1), logits.shape[1]).float()
    held_out = answers - inverse @ (answers - answers.mean(0)) / inverse.diagonal()[:, None]
    recovered = one_hot(held_out.argmax(1), logits.shape[1]).float()
    chance = float(answers.mean(0) @ recovered.mean(0))
    kappa = (float((answers * recovered).sum(1).mean()) - chance) / (1 + _TINY - chance)
    return -math.log(1.05 - kappa) * (1 - 1 / logits.shape[1])


def _centre(logits: Tensor) -> Tensor:
    levelled = logits - logits.mean(1, keepdim=True)
    return levelled - levelled.mean(0)
