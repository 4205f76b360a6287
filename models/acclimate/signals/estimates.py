"""Estimates accuracy with no labels, where something other than the model can vouch for it.

A model that is sure and wrong looks like one that is sure and right. So its own confidence is no
basis. The reference's probe is one, and so are clusters that the method has found reason to trust.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from acclimate.bank import Bank
from acclimate.bank.probe import LEAST_SHIFT, Probe
from acclimate.gates import Gate, find_log_odds, load_gates
from acclimate.types import Estimate, EstimatedAccuracy

_GATES = load_gates("acclimate.signals")
_FEWEST_ROWS, _NEIGHBOURS = 32, 8
_LEAST_TRUST = 0.8
_LEAST_ERROR = 0.03


@dataclass(frozen=True)
class Basis:
    """An estimate, and the statistics from which a quantile regression gives its error."""

    accuracy: float
    gate: str
    statistics: dict[str, float]

    def finish(self, gates: dict[str, Gate] = _GATES) -> Estimate:
        error = max(_LEAST_ERROR, find_log_odds(gates[self.gate], self.statistics))
        widest = max(self.accuracy, 1 - self.accuracy)
        return Estimate(round(self.accuracy, 4), round(min(error, widest), 4))


def estimate_accuracy(
    bank: Bank, rows: Tensor, drift: float, classes: Sequence[int]
) -> tuple[EstimatedAccuracy | None, str | None]:
    """Of these rows, which are in order of arrival; or else why there is none."""
    if bases := find_bases(bank, rows, drift, classes):
        return EstimatedAccuracy(*(each.finish() for each in bases)), None
    if len(rows) < _FEWEST_ROWS:
        return None, "There are too few images."
    return None, "Nothing vouches for these answers: give a reference set, or audit some images."


def find_bases(bank: Bank, rows: Tensor, drift: float, classes: Sequence[int] = ()) -> list[Basis]:
    """For the source's answers and the adapted ones; or none. Only `classes` occur, if given."""
    adapted, trust = bank.adapted[rows], bank.trust[rows]
    sides = bank.logits[rows].argmax(1), adapted
    # An answer is as likely to be right as the method says, and else taken to be wrong.
    confidences = [bank.adapted_confidence[rows] * (each == adapted) for each in sides]
    if probe := bank.probe:
        if classes and (narrow := probe.restrict(possible := adapted.new_tensor(classes))):
            probe = replace(narrow, classes=possible[narrow.classes])
        return [
            _ask_probe(bank, probe, rows, *each) for each in zip(sides, confidences, strict=True)
        ]
    if len(rows) < _FEWEST_ROWS or min(float(trust.mean()), float(trust[-1])) < _LEAST_TRUST:
        return []
    features = bank.generic_features[rows]
    nearest = (features @ features.T).fill_diagonal_(-2).topk(_NEIGHBOURS).indices
    discord = float((adapted[nearest] != adapted[:, None]).float().mean())
    return [
        Basis(
            accuracy,
            "error_clusters",
            {
                "distrust": 1 - float(trust.mean()),
                "discord": discord * accuracy,
                "drift": _ramp_shift(drift) * discord * accuracy,
            },
        )
        for accuracy in (float(each.mean()) for each in confidences)
    ]


def _ask_probe(
    bank: Bank, probe: Probe, rows: Tensor, answers: Tensor, confidence: Tensor
) -> Basis:
    features, trust = bank.generic_features[rows], float(bank.trust[rows].mean())
    sureness, position = probe.predict(features).softmax(1).max(1)
    # The probe cannot judge an image of a class that the reference lacks. Those are far from it.
    is_covered, distance = torch.isin(answers, probe.classes), bank.reference_distance[rows]
    is_beyond = ~is_covered & (
        distance > distance[is_covered].quantile(0.9) if is_covered.any() else True
    )
    agreement = float(confidence.where(is_beyond, probe.classes[position] == answers).mean())
    gap = float(confidence.mean()) - agreement
    accuracy = agreement + trust * gap / 2
    shift = _ramp_shift(probe.measure_shift(features)[1]) if len(rows) > 1 else 1.0
    statistics = {
        "sampling": len(rows) ** -0.5,
        "gap": abs(gap),
        # The model and the probe can be wrong together, so more can be lost than gained.
        "doubt": accuracy * (1 - float(sureness.masked_fill(is_beyond, 0).mean())),
        "probe_error": accuracy * probe.error,
        "shift": accuracy * shift * (1 - trust),
    }
    return Basis(accuracy, "error_reference", statistics)


def _ramp_shift(distance: float) -> float:
    """A small shift can cost as much as a large one."""
    return min(1.0, max(0.0, 2 * distance / LEAST_SHIFT - 1))
