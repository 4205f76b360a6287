"""Scores how much an image looks like none of the model's classes, and keeps it from looking sure.

Self-training would make any cluster certain, also one of things that the model has never seen.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from acclimate.bank import SAMPLED, Bank
from acclimate.bank.geometry import affinity, find_centre
from acclimate.gates import Gate, find_log_odds, load_gates

GATES = load_gates("acclimate.signals")
UNFAMILIAR = 0.5
"""An image that scores more counts as one of no class."""
_WINDOW, _NEIGHBOURS = 256, 8
_REACH_POWER = 3
# From this score on, adaptation may not make an image sure.
_DOUBTFUL, _NOT_SURE = 0.04, 0.79
# Few known images score more. From here the limit falls further.
_STRANGE, _LOWEST_LIMIT = 0.25, 0.3
_TINY = 1e-4


def describe_images(bank: Bank, rows: Tensor, answers: Tensor) -> dict[str, dict[str, Tensor]]:
    """What each gate reads, for rows that were given the classes `answers`."""
    # With the near-duplicates, since a tight cluster of strangers is full of them.
    posted = ((bank.last_posted > 0) & (bank.route == SAMPLED)).nonzero().flatten()
    window = posted[bank.arrival[posted].argsort()[-_WINDOW:]] if len(posted) else rows
    features, around = bank.generic_features[rows], bank.generic_features[window]
    logits, centre = bank.logits[window], around.mean(0)
    nearest = (features @ around.T).topk(min(_NEIGHBOURS + 1, len(window))).indices
    # The model's top logit, over its mean one, is low on what it has not been trained on.
    response = logits.amax(1) - logits.mean(1)
    found = {
        "stream": {
            "remoteness": _compare((features - centre).norm(dim=1), (around - centre).norm(dim=1)),
            "response": _compare(response[nearest].mean(1), response),
            "backing": logits.softmax(1)[nearest, answers[:, None]].mean(1),
        }
    }
    distance, usual = bank.reference_distance[rows], bank.reference_distance[window]
    if bank.reference and distance.all():
        # The lower quartile, which stays with the known images even if half are not.
        usual = usual[usual > 0] if usual.any() else distance
        found["reference"] = {
            "distance": distance.log(),
            "beyond_stream": (distance / usual.quantile(0.25)).log(),
        }
    return found


def score_images(
    statistics: dict[str, dict[str, Tensor]], gates: dict[str, Gate] = GATES
) -> tuple[Tensor, Tensor]:
    """Each image's score by the best gate that there is, and its highest by any."""
    scores = [
        torch.sigmoid(find_log_odds(gates[f"unfamiliar_{name}"], each))
        for name, each in statistics.items()
    ]
    return scores[-1], torch.stack(scores).amax(0)


def measure_unfamiliarity(bank: Bank, rows: Tensor, answers: Tensor) -> Tensor:
    """[rows, 2], as `score_images`, but an image near a labelled one follows its label."""
    scores = torch.stack(score_images(describe_images(bank, rows, answers)))
    for count, mask, value in (
        (bank.label_count, bank.is_labelled, 0.0),
        (bank.unknown_count, bank.is_unknown, 1.0),
    ):
        if count:
            features = bank.generic_features
            reach = affinity(features[rows], features[mask], find_centre(features)).amax(1)
            scores = scores.lerp(torch.full_like(scores, value), reach**_REACH_POWER)
    return scores.masked_fill(bank.is_labelled[rows], 0).T


def find_limit(own_confidence: Tensor, unfamiliar: Tensor) -> Tensor:
    """The highest confidence that adaptation may give."""
    doubt = (2 * unfamiliar / _DOUBTFUL - 1).clamp(0, 1)
    strangeness = ((unfamiliar - _STRANGE) / (1 - _STRANGE)).clamp_min(0)
    limit = 1 - (1 - _NOT_SURE) * doubt - (_NOT_SURE - _LOWEST_LIMIT) * strangeness
    return own_confidence.maximum(limit)


def limit_confidence(probabilities: Tensor, limit: Tensor) -> Tensor:
    """Mixes in even shares, which leaves the classes in their order."""
    even, top = 1 / probabilities.shape[1], probabilities.amax(1)
    kept = ((limit - even) / (top - even).clamp_min(_TINY)).clamp(0.01, 1)[:, None]
    mixed = normalize(kept * probabilities + (1 - kept) * even, p=1)
    return mixed.where((top > limit + _TINY)[:, None], probabilities)


def _compare(values: Tensor, usual: Tensor) -> Tensor:
    return ((values + _TINY) / (usual.median() + _TINY)).log().clamp(-3, 3)
