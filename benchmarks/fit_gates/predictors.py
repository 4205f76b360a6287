"""Fits the gates that admit a predictor to the ensemble.

Each gate is a logistic regression that tells the moments of a stream at which its step would help
from those at which it would harm. Its intercept is then lowered until nearly all the harmful ones
are refused, each judged by a fit that has not seen its data set.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression

from acclimate.bank import Bank
from acclimate.gates import Gate, find_log_odds
from acclimate.methods.consensus.constants import Constants
from acclimate.methods.consensus.selection import list_candidates
from acclimate.options import BANK_CAPACITY, GENERIC
from acclimate.streams.renormalisation import Renormalisation
from benchmarks import specialist_streams, streams
from benchmarks.features import FeatureCache
from benchmarks.renormalising import find_renormaliser
from benchmarks.scoring import score
from benchmarks.streams import Case

_BATCH_SIZE, _LOOKS = 32, (32, 64, 96, 128, 192, 256, 384)
_LONGEST = 448
# In points of accuracy: less is noise, and more counts as no more.
_LEAST_GAIN, _LARGEST_GAIN = 2.0, 35.0
_HARM_REFUSED = 0.997
_PENALTY = 200.0


@dataclass(frozen=True)
class Example:
    gate: str
    trade: str
    statistics: dict[str, float]
    gain: float


def list_cases() -> list[Case]:
    """ResNets alone. With MobileNets too, the gates refuse far more of both kinds' gains."""
    cases = [*specialist_streams.two_class_cases(), *specialist_streams.shuffled_cases()]
    cases += specialist_streams.skewed_cases()
    cases += (c for c in streams.main_cases() if c.group in ("pacs-same", "pacs-iid", "pacs-rsut"))
    skewed = (c for c in streams.stress_cases() if c.group in ("single-class", "95%-one-class"))
    return cases + [case for case in skewed if case.model.startswith("pacs")][::3]


@torch.no_grad()
def gather(features: FeatureCache, seed: int, number: int) -> list[Example]:
    case = list_cases()[number]
    images, truth, _ = case.build(features, [GENERIC], seed)
    renormaliser = find_renormaliser(features, case.model)
    assert renormaliser
    alone = Bank(BANK_CAPACITY)
    helped = Bank(BANK_CAPACITY, case.encode_reference(features, [GENERIC]))
    renormalisation, looks = Renormalisation(alone, renormaliser), []
    for positions in torch.arange(min(len(images), _LONGEST)).split(_BATCH_SIZE):
        batch, clock = images.select(positions.tolist()), alone.clock
        rows, _ = alone.add(batch), helped.add(batch)
        renormalisation.observe(rows, batch.crops, clock, wanted=True, in_use=True)
        if alone.clock in _LOOKS:
            for bank in (alone, helped):
                found = list_candidates(bank, Constants())
                looks += [(bank, clock, gate, candidate) for gate, candidate in found.items()]
    examples = []
    for bank, start, gate, candidate in looks:
        # Class after class, what comes next is soon of another class.
        end = start + 3 * _BATCH_SIZE if case.group == "class after class" else len(bank)
        rows = torch.arange(start, min(end, len(bank)))
        new, old = (
            score(logits.softmax(1), truth[rows])
            for logits in (candidate.ensemble.predict(bank, rows), bank.logits[rows])
        )
        gain = min(new.plain - old.plain, new.class_mean - old.class_mean)
        if gain < 0 and new.plain >= old.plain - _LEAST_GAIN and case.variant:
            # One image of a rare class.
            continue
        if gain < 0 or _should_pass(gate, case):
            examples.append(Example(gate, case.sets[0].trade, candidate.statistics, gain))
    return examples


def _should_pass(gate: str, case: Case) -> bool:
    """Where a stream lacks classes, to gain by normalising it is luck."""
    if gate == "renormalised":
        return case.group in ("nine shifted", "two-class shifted")
    return gate == "probe" or case.group in ("nine shifted", "two-class shifted", "pacs-iid")


def _regress(examples: Sequence[Example]) -> dict[str, float]:
    table = np.array([list(each.statistics.values()) for each in examples])
    gains = np.array([each.gain for each in examples])
    mean, spread = table.mean(0), table.std(0)
    model = LogisticRegression(C=1 / _PENALTY)
    model.fit((table - mean) / spread, gains > 0, np.abs(gains).clip(max=_LARGEST_GAIN))
    weights = model.coef_[0] / spread
    gate = dict(zip(examples[0].statistics, weights.tolist(), strict=True))
    return {"intercept": float(model.intercept_[0] - weights @ mean)} | gate


def _judge_harmful(examples: Sequence[Example]) -> Iterator[float]:
    for trade in sorted({each.trade for each in examples}):
        gate = _regress([each for each in examples if each.trade != trade])
        harmful = (each for each in examples if each.trade == trade and each.gain < 0)
        yield from (find_log_odds(gate, each.statistics) for each in harmful)


def fit(examples: Sequence[Example]) -> dict[str, Gate]:
    gates: dict[str, Gate] = {}
    for name in sorted({each.gate for each in examples}):
        own = [each for each in examples if each.gate == name and abs(each.gain) > _LEAST_GAIN]
        gate = _regress(own)
        gate["intercept"] -= float(np.quantile(list(_judge_harmful(own)), _HARM_REFUSED))
        gates[name] = gate
    return gates
