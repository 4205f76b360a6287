"""Scores a replay, and words the result."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from acclimate.options import FEWEST_TO_ADAPT
from acclimate_service.cli.replay.load import Record
from acclimate_service.cli.replay.plan import Item
from acclimate_service.cli.replay.target import Answer

_SKIPPED_SHOWN = 10
_LOSSES_SHOWN, _FEWEST_IN_A_CLASS = 3, 10
_NOTABLE_LAG_MS = 100


@dataclass(frozen=True)
class Comparison:
    source: float
    adapted: float


@dataclass(frozen=True)
class Scores:
    """Shares are in per cent. Accuracies are None where no image has a class."""

    images: int
    changed: float
    accuracy: Comparison | None
    class_mean_accuracy: Comparison | None


@dataclass(frozen=True)
class Report:
    overall: Scores
    domains: dict[str, Scores]
    classes_that_lost: dict[str, Comparison]
    """The accuracy of those that lost most."""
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


def build_report(items: Sequence[Item], record: Record, class_names: Sequence[str]) -> Report:
    answered = [(items[at], answer) for at, answer in sorted(record.answers.items())]
    domains = defaultdict(list)
    for item, answer in answered:
        domains[item.domain].append((item, answer))
    return Report(
        overall=_score(answered),
        domains={name: _score(pairs) for name, pairs in domains.items()},
        classes_that_lost={class_names[c]: pair for c, pair in _find_losses(answered)},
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


def _score(answered: Sequence[tuple[Item, Answer]]) -> Scores:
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


def _find_losses(answered: Sequence[tuple[Item, Answer]]) -> list[tuple[int, Comparison]]:
    classes = defaultdict(list)
    for item, answer in answered:
        if item.class_index is not None:
            classes[item.class_index].append((item, answer))
    scored = [(index, _score(pairs)) for index, pairs in classes.items()]
    lost = [
        (index, pair)
        for index, scores in scored
        if (pair := scores.accuracy)
        and pair.adapted < pair.source
        and scores.images >= _FEWEST_IN_A_CLASS
    ]
    return sorted(lost, key=lambda each: each[1].adapted - each[1].source)[:_LOSSES_SHOWN]


def format_report(report: Report) -> str:
    rows = list(report.domains.items())
    if len(rows) > 1:
        rows.append(("all", report.overall))
    width = max(len("domain"), *(len(name) for name, _ in rows))
    lines = [f"{'domain':<{width}}  images  changed"]
    if report.overall.accuracy:
        lines[0] += "   source  adapted   gain" * 2
        lines.insert(0, f"{'':<{width + 17}}   {' accuracy ':-^22}   {' class-mean ':-^22}")
    for name, scores in rows:
        line = f"{name:<{width}}  {scores.images:>6}  {scores.changed:>6.1f}%"
        for pair in filter(None, (scores.accuracy, scores.class_mean_accuracy)):
            line += (
                f"   {pair.source:>6.1f}  {pair.adapted:>7.1f}  {pair.adapted - pair.source:>+5.1f}"
            )
        lines.append(line)

    latencies = ", ".join(f"{name} {value:,.0f} ms" for name, value in report.latency_ms.items())
    lines += [
        "",
        f"throughput  {report.images_per_second:.1f} images/s over {report.seconds:.1f} s",
        f"latency     {latencies}",
        f"errors      {sum(report.errors.values())} in {report.requests} requests",
        *(f"  {count} x {error}" for error, count in report.errors.items()),
    ]
    if losses := report.classes_that_lost.items():
        words = (f"{name} {pair.source:.0f} to {pair.adapted:.0f}" for name, pair in losses)
        lines.append(f"lost most   {', '.join(words)}")
    if report.overall.images < FEWEST_TO_ADAPT:
        lines.append(f"note        consensus changes no answer before {FEWEST_TO_ADAPT} images")
    if report.labels_given:
        lines.append(f"feedback    {report.labels_given} labels")
    if report.client_lag_ms > _NOTABLE_LAG_MS:
        lines.append(f"client lag  replay itself sent up to {report.client_lag_ms:,.0f} ms late")
    if report.skipped:
        lines.append(f"skipped     {len(report.skipped)} unreadable, or not images")
        lines += [f"  {path}: {why}" for path, why in report.skipped.items()][:_SKIPPED_SHOWN]
        if (hidden := len(report.skipped) - _SKIPPED_SHOWN) > 0:
            lines.append(f"  and {hidden} more, which --json lists")
    return "\n".join(lines)
