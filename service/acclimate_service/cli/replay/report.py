"""Scores a replay."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from acclimate import Labels
from acclimate_service.cli.replay.details import Comparison, Details, find_details
from acclimate_service.cli.replay.load import Answered, Record
from acclimate_service.cli.replay.verdict import Verdict, find_verdict

_LOSSES_SHOWN, _FEWEST_IN_A_CLASS = 3, 10
_SETTINGS_SHOWN = ("method", "learner", "classes", "priors", "costs")


@dataclass(frozen=True)
class Scores:
    """Shares are in per cent. Accuracies are None where no image has a class."""

    images: int
    changed: float
    accuracy: Comparison[float] | None
    class_mean_accuracy: Comparison[float] | None


@dataclass(frozen=True)
class Status:
    status: str | None
    reason: str | None


@dataclass(frozen=True)
class Report:
    """`verdict`, `details` and the losses are over all orders, and the rest is of the first."""

    overall: Scores
    domains: dict[str, Scores]
    verdict: Verdict | None
    details: Details
    classes_that_lost: dict[str, Comparison[float]]
    """The recall of those that lost most."""
    streams: list[Status]
    settings: dict[str, Any]
    requests: int
    labels_given: int
    seconds: float
    images_per_second: float
    latency_ms: dict[str, float]
    client_lag_ms: float
    errors: dict[str, int]
    skipped: dict[str, str]


def class_mean(correct: npt.ArrayLike, truth: npt.ArrayLike) -> float:
    """The mean, over the classes that occur, of each one's accuracy in per cent."""
    _, classes = np.unique(np.asarray(truth), return_inverse=True)
    return 100 * float(np.mean(np.bincount(classes, np.asarray(correct)) / np.bincount(classes)))


def build_report(records: Sequence[Record], labels: Labels) -> Report:
    """There is a record for each order."""
    record, runs = records[0], [each.answered for each in records if each.answers]
    answered, domains = runs[0], defaultdict(list)
    for item, answer in answered:
        domains[item.domain].append((item, answer))
    details = find_details(runs, labels.names)
    lost = [
        (each.label, each.recall)
        for each in details.classes
        if each.recall.adapted < each.recall.source and each.images >= _FEWEST_IN_A_CLASS
    ]
    settings = {n: v for i in record.streams[:1] for n in _SETTINGS_SHOWN if (v := vars(i)[n])}
    costs = {labels.index(name): cost for name, cost in settings.get("costs", {}).items()}
    return Report(
        overall=_score(answered),
        domains={name: _score(pairs) for name, pairs in domains.items()},
        verdict=find_verdict(runs, costs),
        details=details,
        classes_that_lost=dict(lost[:_LOSSES_SHOWN]),
        streams=[Status(each.status, each.reason) for each in record.streams],
        settings=settings,
        requests=record.requests,
        labels_given=record.labels_given,
        seconds=record.seconds,
        images_per_second=len(answered) / record.seconds,
        latency_ms={
            f"p{p}": 1000 * float(np.percentile(record.latencies, p)) for p in (50, 95, 99)
        },
        client_lag_ms=1000 * record.largest_lag,
        errors=dict(record.errors),
        skipped={str(path): reason for path, reason in record.skipped.items()},
    )


def _score(answered: Answered) -> Scores:
    changed = 100 * sum(answer.source != answer.adapted for _, answer in answered) / len(answered)
    labelled = [
        (item.class_index, answer.source, answer.adapted)
        for item, answer in answered
        if item.class_index is not None
    ]
    if not labelled:
        return Scores(len(answered), changed, None, None)
    truth, *guesses = np.array(labelled).T
    plain = Comparison(*(100 * float(np.mean(guess == truth)) for guess in guesses))
    balanced = Comparison(*(class_mean(guess == truth, truth) for guess in guesses))
    return Scores(len(answered), changed, plain, balanced)
