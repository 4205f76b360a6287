"""Judges from the newest rows whether the stream can be adapted to, and how biased the source is.

A source that keeps giving one answer is either biased or right. The generic features tell which:
several classes form separate clusters, and the source's outputs differ between them.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from acclimate.bank import UNLABELLED
from acclimate.bank.geometry import multiply
from acclimate.bank.search import Search
from acclimate.bank.views import BankView
from acclimate.gates import find_log_odds
from acclimate.methods.consensus.constants import Constants
from acclimate.options import FEWEST_TO_ADAPT

RAMP = (-1.5, 1.5)
"""The log-odds over which trust and balance rise from 0 to 1."""
NEIGHBOURS, _ROWS_A_NEIGHBOUR = 8, 12
_MOST_PROOF = 4
_MOST_FOR_A_GAP = 20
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

    nearest = search(features, features, NEIGHBOURS + 1)[1][:, 1:]
    close = _count_close(len(rows))
    trust = balance = 1.0
    if not is_balanced:
        described = describe_window(logits, features, nearest)
        labelled_classes = len(set(bank.label[rows].tolist()) - {UNLABELLED})
        proof = constants.label_trust * min(_MOST_PROOF, max(0, labelled_classes - 1))
        trust, balance = (
            _ramp(find_log_odds(constants.gates[name], described) + proof, *RAMP)
            for name in ("trust", "balance")
        )
        trust = trust if trust >= constants.least_trust else 0.0

    confidence, guesses = (logits - logits.mean(0)).softmax(1).max(1)
    agrees = (guesses[nearest] == guesses[:, None]).float()
    return Statistics(
        trust=trust,
        support=_ramp(float(agrees[:, close // 2 : close].mean()), *constants.support_range),
        tail=_ramp(
            _measure_tail(agrees[-_TAIL_ROWS:], confidence[-_TAIL_ROWS:]), *constants.tail_range
        ),
        balance=constants.balance * balance,
        margin=margin,
        bias=constants.bias_removal * trust * logits.mean(0),
        scale=scale,
    )


def describe_window(logits: Tensor, features: Tensor, nearest: Tensor) -> dict[str, float]:
    """What the gates `trust` and `balance` read. `nearest` lists each row's neighbours."""
    classes, (spread, skew) = logits.shape[1], _describe_cosines(features)
    top_share = (float(logits.softmax(1).mean(0).max()) * classes - 1) / (classes - 1)
    return {
        "cosine_spread": spread,
        "cosine_skew": skew,
        "coherence": _measure_coherence(logits, nearest[:, : _count_close(len(logits))]),
        "top_share": top_share,
        "top_share_squared": top_share**2,
        "log_rows": math.log(len(logits)),
        "chance": 1 / classes,
        "eigengap": _measure_eigengap(features[-_TAIL_ROWS:], classes),
    }


def _count_close(rows: int) -> int:
    """Among few rows, the farther neighbours are of other classes whatever the stream is like."""
    return min(NEIGHBOURS, rows // _ROWS_A_NEIGHBOUR)


def _measure_eigengap(features: Tensor, classes: int) -> float:
    """C clusters span C - 1 directions, so the covariance's eigenvalues drop after that many."""
    if classes > _MOST_FOR_A_GAP:
        return 0.0
    centred = features - features.mean(0)
    values = torch.linalg.eigvalsh(multiply(centred, centred.T)).flip(0).clamp_min(1e-6)
    return math.log(values[classes - 2] / values[classes - 1]) / classes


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
