"""What lies behind a replay's accuracy: classes, confusions, calibration and unknown images."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
from scipy.stats import rankdata

from acclimate_service.cli.replay.load import Answered

SURE = 0.8
_BINS = 15
_SIDES = ("source", "adapted")


@dataclass(frozen=True)
class Comparison[T]:
    source: T
    adapted: T


@dataclass(frozen=True)
class ClassScores:
    label: str
    images: int
    recall: Comparison[float]
    precision: Comparison[float | None]
    """None if the class was never the answer."""


@dataclass(frozen=True)
class Confusion:
    truth: str
    answer: str
    images: Comparison[float]


@dataclass(frozen=True)
class Calibration:
    error: float
    """The expected calibration error, in points."""
    curve: list[tuple[float, float]]
    """For each bin that has images, their mean confidence and their accuracy."""


@dataclass(frozen=True)
class UnknownScores:
    images: int
    sure: Comparison[float]
    """The share with a confidence over SURE."""
    auroc: float | None
    """Of `unfamiliar`, against the images that have a class."""


@dataclass(frozen=True)
class Details:
    """Means over the orders. Shares are in per cent."""

    classes: list[ClassScores]
    """Those that lost most come first."""
    confusions: list[Confusion]
    """The commonest come first."""
    calibration: Comparison[Calibration] | None
    unknown: UnknownScores | None


def find_details(runs: Sequence[Answered], names: Sequence[str]) -> Details:
    answered = [pair for run in runs for pair in run]
    known = [pair for pair in answered if pair[0].class_index is not None]
    truth = [item.class_index or 0 for item, _ in known]
    given = {side: [getattr(answer, side) for _, answer in known] for side in _SIDES}
    pairs = {side: Counter(zip(truth, given[side], strict=True)) for side in _SIDES}
    answers = {side: Counter(given[side]) for side in _SIDES}

    def score(index: int, count: int) -> ClassScores:
        right = {side: 100 * pairs[side][index, index] for side in _SIDES}
        return ClassScores(
            names[index],
            round(count / len(runs)),
            _compare(lambda side: right[side] / count),
            _compare(lambda side: right[side] / total if (total := answers[side][index]) else None),
        )

    def count(pair: tuple[int, int]) -> Confusion:
        images = _compare(lambda side: pairs[side][pair] / len(runs))
        return Confusion(names[pair[0]], names[pair[1]], images)

    def calibrate(side: str) -> Calibration:
        confidence = [getattr(answer, f"{side}_confidence") for _, answer in known]
        return measure_calibration(confidence, np.equal(given[side], truth))

    classes = [score(*each) for each in sorted(Counter(truth).items())]
    errors = (pairs["source"] | pairs["adapted"]).most_common()
    return Details(
        sorted(classes, key=lambda each: each.recall.adapted - each.recall.source),
        [count(pair) for pair, _ in errors if pair[0] != pair[1]],
        _compare(calibrate) if known else None,
        _score_unknown([pair for pair in answered if pair[0].is_unknown], known, len(runs)),
    )


def measure_calibration(confidence: npt.ArrayLike, correct: npt.ArrayLike) -> Calibration:
    confidence, correct = np.asarray(confidence), np.asarray(correct)
    bins = np.minimum((confidence * _BINS).astype(int), _BINS - 1)
    sizes, claimed, right = (np.bincount(bins, each) for each in (None, confidence, correct))
    sums = zip(sizes.tolist(), claimed.tolist(), right.tolist(), strict=True)
    curve = [(100 * c / n, 100 * r / n) for n, c, r in sums if n]
    return Calibration(100 * float(np.abs(claimed - right).sum() / len(bins)), curve)


def measure_auroc(positive: npt.ArrayLike, negative: npt.ArrayLike) -> float:
    """How often a positive has the higher score of a pair."""
    count, others = len(np.asarray(positive)), len(np.asarray(negative))
    ranks = rankdata(np.concatenate([positive, negative]))[:count]
    return float((ranks.sum() - count * (count + 1) / 2) / (count * others))


def _score_unknown(unknown: Answered, known: Answered, orders: int) -> UnknownScores | None:
    if not unknown:
        return None

    def count_sure(side: str) -> float:
        return 100 * float(np.mean([getattr(a, f"{side}_confidence") > SURE for _, a in unknown]))

    scores = [[answer.unfamiliar for _, answer in each] for each in (unknown, known)]
    auroc = measure_auroc(*scores) if known else None
    return UnknownScores(round(len(unknown) / orders), _compare(count_sure), auroc)


def _compare[T](measure: Callable[[str], T]) -> Comparison[T]:
    return Comparison(*map(measure, _SIDES))
