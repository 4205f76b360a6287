"""Judges from the newest rows whether the stream can be adapted to, and how biased the source is.

A source that keeps giving one answer is either biased or right. The generic features tell which:
several classes form separate clusters, and the source's outputs differ between them.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from acclimate.bank import UNLABELLED, BankView
from acclimate.bank.geometry import multiply
from acclimate.bank.search import Search
from acclimate.methods.consensus.constants import Constants
from acclimate.options import FEWEST_TO_ADAPT

_NEIGHBOURS = 8
_TAIL_ROWS = 256
_FLATTEST_MARGIN = 0.5


@dataclass(frozen=True, kw_only=True)
class Statistics:
    trust: float = 0.0
    """From 0, where the source's answers stand, to 1."""
    support: float = 0.0
    """From 0, where classes are too thinly spread for a fit to learn them, to 1."""
    tail: float = 0.0
    """From 0 to 1, where many images are of rare classes, which a fit would swallow."""
    balance: float = 0.0
    """How hard to even out the classes: an exponent on their shares."""
    margin: float
    """The source's mean lead of its first logit over its second."""
    bias: Tensor
    """[classes]: the part of every logit that is owed to the stream, not to the image."""
    scale: float

    @property
    def fit_share(self) -> float:
        return self.trust * self.support

    def weigh(self, logits: Tensor) -> Tensor:
        """What each row's logits say about its class, as log-probabilities."""
        return ((logits - self.bias) * self.scale).log_softmax(1)


def measure_window(
    bank: BankView,
    rows: Tensor,
    logits: Tensor,
    search: Search,
    constants: Constants,
    *,
    is_balanced: bool,
) -> Statistics:
    """`is_balanced` says that the stream is already known to hold all the classes."""
    features = bank.generic_features[rows]
    first, second = logits.topk(2).values.T
    margin = max(float((first - second).mean()), 1e-4)
    # A model with very flat outputs is not thereby a model with nothing to say.
    scale = constants.evidence_scale * max(margin, _FLATTEST_MARGIN**2 / margin)
    if len(rows) < FEWEST_TO_ADAPT:
        return Statistics(margin=margin, bias=torch.zeros_like(logits[0]), scale=scale)

    nearest = search(features, features, _NEIGHBOURS + 1)[1][:, 1:]
    # Among few rows, the farther neighbours are of other classes whatever the stream is like.
    close = min(_NEIGHBOURS, len(rows) // 12)
    classes, size = logits.shape[1], math.log(len(rows) / 100)
    spread, skew = _describe_cosines(features)
    top_share = (float(logits.softmax(1).mean(0).max()) * classes - 1) / (classes - 1)
    labelled_classes = len(set(bank.label[rows].tolist()) - {UNLABELLED})
    log_odds = (
        constants.trust_offset
        + 4.2 * (skew - 0.7)
        + 19 * (spread - 0.2)
        + 5.1 * (_measure_coherence(logits, nearest[:, :close]) - 0.27)
        - 9.7 * max(0, top_share - 0.3)
        + 1.2 * size
        - 4.3 / classes
        + 0.5 * min(4, max(0, labelled_classes - 1))
    )
    if is_balanced:
        log_odds = math.inf
    trust = _ramp(log_odds, -1, 2)
    # A few large clusters spread the cosines widely, and are no reason to expect every class.
    every_class = log_odds - 2.6 + 1.4 * size - 21 * (spread - 0.2)

    confidence, guesses = (logits - logits.mean(0)).softmax(1).max(1)
    agrees = (guesses[nearest] == guesses[:, None]).float()
    return Statistics(
        trust=trust,
        support=_ramp(float(agrees[:, close // 2 : close].mean()), *constants.support_range),
        tail=_ramp(_measure_tail(agrees[-_TAIL_ROWS:], confidence[-_TAIL_ROWS:]), 0.28, 0.58),
        balance=constants.balance * (1 + math.tanh(every_class / 2)) / 2,
        margin=margin,
        bias=constants.bias_removal * trust * logits.mean(0),
        scale=scale,
    )


def _describe_cosines(features: Tensor) -> tuple[float, float]:
    """Spread and skew over all pairs. Two clusters widen the spread; many give a right tail."""
    centred = normalize(features - features.mean(0))
    # Every cosine but the diagonal's.
    pairs = multiply(centred, centred.T).flatten()[1:].view(len(features) - 1, -1)[:, :-1]
    deviations = pairs - pairs.mean()
    spread = deviations.square().mean().sqrt().clamp_min(1e-6)
    return float(spread), float((deviations / spread).pow(3).mean())


def _measure_coherence(logits: Tensor, nearest: Tensor) -> float:
    """Moran's I: how far a row's logits go together with those of its generic neighbours."""
    deviations = logits - logits.mean(1, keepdim=True)
    deviations -= deviations.mean(0)
    around = embedding_bag(nearest, deviations, mode="mean")
    return float((deviations * around).sum() / deviations.square().sum().clamp_min(1e-12))


def _measure_tail(agrees: Tensor, confidence: Tensor) -> float:
    """Of the rows that the source is surest of, the share whose class hardly any neighbour has."""
    surest = confidence.topk(len(confidence) // 4).indices
    return float((agrees[surest].sum(1) <= 1).float().mean())


def _ramp(value: float, low: float, high: float) -> float:
    return min(1.0, max(0.0, (value - low) / (high - low)))
