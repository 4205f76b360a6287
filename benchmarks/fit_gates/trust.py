"""Fits the gates `trust` and `balance`, for the most gain with no stream under its source.

Each stream is played with full trust, with and without balancing. A batch's gain at other values is
taken to lie on the line between, which makes the gain a smooth function of the gates' weights.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import relu

from acclimate.bank.retention import limit_recent
from acclimate.bank.search import search_torch
from acclimate.gates import Gate
from acclimate.methods.consensus import Consensus
from acclimate.methods.consensus.constants import GATES, Constants
from acclimate.methods.consensus.statistics import NEIGHBOURS, RAMP, describe_window
from acclimate.options import FEWEST_TO_ADAPT, GENERIC
from benchmarks import specialist_streams, streams
from benchmarks.ablations import OPEN, SHUT
from benchmarks.features import FeatureCache
from benchmarks.harness import new_stream
from benchmarks.streams import Case, mostly

_BATCH_SIZE = 32
# In points of accuracy.
_HARMLESS = 0.3
_HARM_WEIGHT = 20.0
_PENALTY = 0.003
_STEPS = 600


@dataclass(frozen=True)
class Played:
    trade: str
    group: str
    statistics: list[dict[str, float]]
    gains: list[list[list[float]]]
    """[batches, without and with balancing, plain and class-mean]: in points of the stream's."""


def list_cases() -> list[Case]:
    cases = [*streams.main_cases(), *streams.stress_cases(), *specialist_streams.two_class_cases()]
    for architecture in ("resnet", "mobilenet"):
        cases += specialist_streams.shuffled_cases(architecture)
        cases += specialist_streams.skewed_cases(architecture)
    cases += _cut_models()
    return [case for case in cases if case.group not in ("first-50", "ten-banks")]


def _cut_models() -> Iterator[Case]:
    """Models of a few classes whose clusters are clear, which the benchmarks have few of."""
    pacs = product(streams.OWN_DOMAINS + streams.PAIRS, ([1, 3], [0, 2, 5], [1, 3, 4, 6]))
    for (model, images), classes in pacs:
        case = Case(f"{len(classes)} classes", model, [images], mostly(classes), classes=classes)
        yield case
        for kept in (classes[:1], classes[-1:], classes[1:]):
            yield replace(case, group="fewer classes", order=mostly(kept))


@torch.no_grad()
def gather(features: FeatureCache, seed: int, number: int) -> list[Played]:
    case = list_cases()[number]
    images, truth, scored = case.build(features, [GENERIC], seed)
    bank = new_stream(capacity=case.bank_capacity).bank
    methods = [Consensus(bank, search_torch) for _ in range(2)]
    for method, balance in zip(methods, (SHUT, OPEN), strict=True):
        method.constants = Constants(gates={**GATES, "trust": OPEN, "balance": balance})
    sizes = truth[scored].bincount(minlength=int(truth.max()) + 1)
    shares = [scored / scored.sum(), scored / (sizes.count_nonzero() * sizes[truth].clamp_min(1))]
    points, statistics, gains = 100 * torch.stack(shares, 1), [], []
    for positions in torch.arange(len(images)).split(_BATCH_SIZE):
        rows = bank.add(images.select(positions.tolist()))
        answers = [method.predict(rows) for method in methods]
        bank.note_answers(rows, answers[1])
        window = bank.newest(min(Constants.window, limit_recent(bank.capacity)))
        if len(window) >= FEWEST_TO_ADAPT:
            generic = bank.generic_features[window]
            nearest = search_torch(generic, generic, NEIGHBOURS + 1)[1][:, 1:]
            statistics.append(describe_window(bank.logits[window], generic, nearest))
            right = torch.stack([bank.logits[rows], *answers]).argmax(2) == truth[positions]
            gains.append(((right[1:].float() - right[0].float()) @ points[positions]).tolist())
    return [Played(case.sets[0].trade, case.group, statistics, gains)] if gains else []


def fit(played: Sequence[Played]) -> dict[str, Gate]:
    table = torch.tensor([list(row.values()) for each in played for row in each.statistics])
    gains = torch.tensor([row for each in played for row in each.gains])
    stream = torch.arange(len(played)).repeat_interleave(
        torch.tensor([len(e.gains) for e in played])
    )
    sizes = Counter(each.group for each in played)
    worth = torch.tensor([1 / (sizes[each.group] * len(sizes)) for each in played])
    mean, spread = table.mean(0), table.std(0)
    weights = torch.zeros(table.shape[1], 2, requires_grad=True)
    intercepts = torch.zeros(2, requires_grad=True)
    optimiser = torch.optim.Adam([weights, intercepts], 0.05)
    with torch.enable_grad():
        for _ in range(_STEPS):
            trust, balance = _ramp((table - mean) / spread @ weights + intercepts).T[..., None]
            by_batch = trust * gains[:, 0].lerp(gains[:, 1], balance)
            by_stream = torch.zeros(len(played), 2).index_add(0, stream, by_batch)
            harm = relu(-by_stream.amin(1) - _HARMLESS).mean()
            loss = _HARM_WEIGHT * harm - worth @ by_stream[:, 1] + _PENALTY * weights.square().sum()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
    plain = weights.detach() / spread[:, None]
    columns = torch.cat([(intercepts.detach() - mean @ plain)[None], plain]).T.tolist()
    names = ["intercept", *played[0].statistics[0]]
    return {
        gate: dict(zip(names, column, strict=True))
        for gate, column in zip(("trust", "balance"), columns, strict=True)
    }


def _ramp(log_odds: Tensor) -> Tensor:
    """The method's own ramp, with soft corners so that the gradient reaches past them."""
    return (4 * log_odds / (RAMP[1] - RAMP[0])).sigmoid()
