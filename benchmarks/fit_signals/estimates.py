"""Fits the stated error of an estimate: a high quantile of its true error, by regression."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import linprog
from scipy.sparse import eye, hstack

from acclimate.gates import Gate
from acclimate.signals.estimates import Basis, find_bases
from acclimate.signals.recent_answers import WINDOW, RecentAnswers
from benchmarks import specialist_streams as specialist
from benchmarks import streams
from benchmarks.features import FeatureCache
from benchmarks.fit_signals.playing import play
from benchmarks.streams import Case
from benchmarks.tables import format_table

# Above the nine in ten that are promised, since another data set will not fit as well.
_QUANTILE = 0.96


@dataclass(frozen=True)
class Example:
    """One look at a stream, for the source's answers or the adapted ones."""

    trade: str
    group: str
    has_reference: bool
    basis: Basis | None
    truth: float


def _group_cases() -> dict[str, list[Case]]:
    shuffled = [*specialist.shuffled_cases(), *specialist.shuffled_cases("mobilenet")]
    shuffled += [*specialist.two_class_cases(), *specialist.set_aside_cases()]
    return {
        "specialist, own domain": [case for case in shuffled if case.group.endswith("own")],
        "specialist, shifted": [case for case in shuffled if not case.group.endswith("own")],
        "specialist, skewed": list(specialist.skewed_cases())[::5],
        "just after a change": list(specialist.changing_cases()),
        "the eleven groups": list(streams.main_cases()),
    }


def list_cases() -> list[tuple[str, Case]]:
    return [(group, case) for group, cases in _group_cases().items() for case in cases]


def gather(features: FeatureCache, number: int) -> list[Example]:
    (group, case), examples = list_cases()[number], []
    changes_at = len(features.paths(case.sets[0]))
    for stream, _, classes in play(features, case):
        bank, signals = stream.bank, stream.monitor.signals
        if group == "just after a change" and not 0 < stream.images - changes_at <= WINDOW:
            continue
        assert signals
        rows = RecentAnswers(bank, ()).sampled
        truth = np.array([classes[bank.ids[row]] for row in rows.tolist()])
        bases: Sequence[Basis | None] = find_bases(bank, rows, signals.drift.distance) or [None] * 2
        for basis, answers in zip(
            bases, (bank.logits[rows].argmax(1), bank.adapted[rows]), strict=True
        ):
            accuracy = float(np.mean(answers.numpy() == truth))
            examples.append(
                Example(case.sets[0].trade, group, bool(bank.reference), basis, accuracy)
            )
    return examples


def fit(examples: Sequence[Example]) -> dict[str, Gate]:
    """Each group weighs the same. No weight is negative, so that no doubt narrows an error."""
    gates: dict[str, Gate] = {}
    for name in ("error_reference", "error_clusters"):
        own = [(each, each.basis) for each in examples if each.basis and each.basis.gate == name]
        table = np.array([[1, *basis.statistics.values()] for _, basis in own])
        errors = [abs(basis.accuracy - each.truth) for each, basis in own]
        _, group, sizes = np.unique(
            [e.group for e, _ in own], return_inverse=True, return_counts=True
        )
        # The pinball loss as a linear program: weights, then shortfalls, then excesses.
        shares, width, ones = 1 / sizes[group], table.shape[1], eye(len(own))
        costs = np.concatenate([np.zeros(width), _QUANTILE * shares, (1 - _QUANTILE) * shares])
        weights = linprog(costs, A_eq=hstack([table, ones, -ones]), b_eq=errors).x[:width]
        gates[name] = dict(zip(["intercept", *own[0][1].statistics], weights.tolist(), strict=True))
    return gates


def report(
    examples: Sequence[Example], gates: dict[str, Gate], left_out: Mapping[str, dict[str, Gate]]
) -> str:
    groups = defaultdict(list)
    for each in examples:
        groups[each.has_reference, each.group].append(each)
    rows = []
    for (has_reference, group), looks in sorted(groups.items(), key=lambda each: not each[0][0]):
        figures = [
            (
                error := abs(each.basis.accuracy - each.truth),
                each.basis.finish(gates).error,
                error <= each.basis.finish(gates).error,
                error <= each.basis.finish(left_out[each.trade]).error,
            )
            for each in looks
            if each.basis
        ]
        off, stated, held, held_left_out = np.mean(figures, 0)
        shown = f"{len(figures) / len(looks):.0%}", f"{100 * off:.1f}", f"{100 * stated:.0f}"
        rows.append(
            [group, "yes" if has_reference else "no", *shown, f"{held:.0%}", f"{held_left_out:.0%}"]
        )
    columns = ["streams", "reference", "given", "points off", "stated error", "held"]
    return format_table([*columns, "held, data set left out"], rows)
