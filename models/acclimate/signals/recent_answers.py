"""What the answers given to a stream's latest images add up to."""

from collections import Counter
from collections.abc import Sequence

from torch import Tensor

from acclimate.bank import Bank
from acclimate.types import Change, ClassShare, Estimate, EstimatedAccuracy, MeasuredAccuracy

WINDOW = 256
_FEWEST_FOR_AN_ESTIMATE = 32
_CLASSES_SHOWN, _CHANGES_SHOWN = 10, 5
# The largest mean errors in docs/signals.md. Those of `consensus` are of the source's and the
# adapted estimate: while the window fills, and once it is full.
_CONSENSUS_ERRORS = ((0.13, 0.13), (0.08, 0.085))
_OWN_CONFIDENCE_ERROR = 0.15


class RecentAnswers:
    def __init__(self, bank: Bank, class_names: Sequence[str]) -> None:
        rows = bank.last_posted.argsort(stable=True)[-WINDOW:]
        self._source_confidence, self._source = bank.logits[rows].softmax(1).max(1)
        self._adapted, self._confidence = bank.adapted[rows], bank.adapted_confidence[rows]
        self._class_names = class_names

    def __len__(self) -> int:
        return len(self._source)

    def measure_changed_share(self) -> float:
        return _average(self._source != self._adapted)

    def estimate_accuracy(self, is_calibrated: bool) -> EstimatedAccuracy | None:
        """An adapted answer is taken to be right as often as its confidence says, and the source's
        where it is the same.
        """
        if len(self) < _FEWEST_FOR_AN_ESTIMATE:
            return None
        if not is_calibrated:
            # Such a method's confidences say less than the source's own.
            own = Estimate(_average(self._source_confidence), _OWN_CONFIDENCE_ERROR)
            return EstimatedAccuracy(own, None if self.measure_changed_share() else own)
        source_error, adapted_error = _CONSENSUS_ERRORS[len(self) == WINDOW]
        source, adapted = self._confidence * (self._source == self._adapted), self._confidence
        return EstimatedAccuracy(
            Estimate(_average(source), source_error), Estimate(_average(adapted), adapted_error)
        )

    def list_class_mix(self) -> list[ClassShare]:
        before, after = Counter(self._source.tolist()), Counter(self._adapted.tolist())
        return [
            ClassShare(
                self._name(index), index, self._share(before[index]), self._share(after[index])
            )
            for index, _ in (before + after).most_common(_CLASSES_SHOWN)
        ]

    def list_commonest_changes(self) -> list[Change]:
        pairs = zip(self._source.tolist(), self._adapted.tolist(), strict=True)
        changes = Counter((source, adapted) for source, adapted in pairs if source != adapted)
        return [
            Change(self._name(source), self._name(adapted), self._share(count))
            for (source, adapted), count in changes.most_common(_CHANGES_SHOWN)
        ]

    def _name(self, index: int) -> str:
        return self._class_names[index] if self._class_names else str(index)

    def _share(self, count: int) -> float:
        return round(count / len(self), 4)


def measure_accuracy(bank: Bank) -> MeasuredAccuracy | None:
    if not bank.label_count:
        return None
    rows = bank.is_labelled
    truth = bank.label[rows]
    source = _average(bank.logits[rows].argmax(1) == truth)
    return MeasuredAccuracy(bank.label_count, source, _average(bank.first_adapted[rows] == truth))


def _average(values: Tensor) -> float:
    return round(float(values.float().mean()), 4)
