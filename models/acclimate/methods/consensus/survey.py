"""Judges from the newest rows whether the stream can be adapted to, and how biased the source is.

A source that keeps giving one answer is either biased or right. The generic features tell which:
several classes form separate clusters, and the source's outputs differ between them.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from acclimate.bank import UNLABELLED, Bank
from acclimate.methods.consensus.constants import Constants
from acclimate.search import Search

_FEWEST_ROWS = 12
_FLATTEST_MARGIN = 0.5


@dataclass(frozen=True)
class Survey:
    trust: float
    """From 0, where the source's answers stand, to 1."""
    balance: float
    """How hard to even out the classes: an exponent on their shares."""
    margin: float
    """The source's mean lead of its first logit over its second."""
    bias: Tensor
    """[classes]: the part of every logit that is owed to the stream, not to the image."""
    scale: float

    def weigh(self, logits: Tensor) -> Tensor:
        """What each row's logits say about its class, as log-probabilities."""
        return ((logits - self.bias) * self.scale).log_softmax(1)


def survey_rows(bank: Bank, rows: Tensor, search: Search, constants: Constants) -> Survey:
    logits, features = bank.logits[rows], bank.generic_features[rows]
    first, second = logits.topk(2).values.T
    margin = max(float((first - second).mean()), 1e-4)
    # A model with very flat outputs is not thereby a model with nothing to say.
    scale = constants.evidence_scale * max(margin, _FLATTEST_MARGIN**2 / margin)
    if len(rows) < _FEWEST_ROWS:
        return Survey(0.0, 0.0, margin, torch.zeros_like(logits[0]), scale)

    classes, size = logits.shape[1], math.log(len(rows) / 100)
    spread, skew = _describe_cosines(features)
    top_share = (float(logits.softmax(1).mean(0).max()) * classes - 1) / (classes - 1)
    labelled_classes = len(set(bank.label[rows].tolist()) - {UNLABELLED})
    log_odds = (
        constants.trust_offset
        + 4.2 * (skew - 0.7)
        + 19 * (spread - 0.2)
        + 5.1 * (_measure_coherence(logits, features, search) - 0.27)
        - 9.7 * max(0, top_share - 0.3)
        + 1.2 * size
        - 4.3 / classes
        + 0.5 * min(4, max(0, labelled_classes - 1))
    )
    trust = min(1.0, max(0.0, (log_odds + 1) / 3))
    # A few large clusters spread the cosines widely, and are no reason to expect every class.
    every_class = log_odds - 2.6 + 1.4 * size - 21 * (spread - 0.2)
    balance = constants.balance * (1 + math.tanh(every_class / 2)) / 2
    return Survey(trust, balance, margin, constants.bias_removal * trust * logits.mean(0), scale)


def _describe_cosines(features: Tensor) -> tuple[float, float]:
    """Spread and skew over all pairs. Two clusters widen the spread; many give a right tail."""
    centred = normalize(features - features.mean(0))
    # Every cosine but the diagonal's.
    pairs = (centred @ centred.T).flatten()[1:].view(len(features) - 1, -1)[:, :-1]
    deviations = pairs - pairs.mean()
    spread = deviations.square().mean().sqrt().clamp_min(1e-6)
    return float(spread), float((deviations / spread).pow(3).mean())


def _measure_coherence(logits: Tensor, features: Tensor, search: Search) -> float:
    """Moran's I: how far a row's logits go together with those of its generic neighbours."""
    count = max(3, min(8, len(features) // 12))
    nearest = search(features, features, count + 1)[1][:, 1:]
    deviations = logits - logits.mean(1, keepdim=True)
    deviations -= deviations.mean(0)
    around = embedding_bag(nearest, deviations, mode="mean")
    return float((deviations * around).sum() / deviations.square().sum().clamp_min(1e-12))
