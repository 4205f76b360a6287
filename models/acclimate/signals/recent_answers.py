"""What the answers given to a stream's latest images add up to."""

from collections import Counter
from collections.abc import Sequence

from acclimate.bank import Bank
from acclimate.signals.audit import average
from acclimate.types import Change, ClassShare

WINDOW = 256
_CLASSES_SHOWN, _CHANGES_SHOWN = 10, 5


class RecentAnswers:
    def __init__(self, bank: Bank, class_names: Sequence[str]) -> None:
        rows = bank.last_posted.argsort(stable=True)[-WINDOW:]
        # A copy of a stream has rows that it was never sent.
        self.rows = rows = rows[bank.last_posted[rows] >= min(bank.own_since + 1, bank.clock)]
        self._source, self._adapted = bank.logits[rows].argmax(1), bank.adapted[rows]
        self._unfamiliar = bank.unfamiliar[rows]
        self._class_names = class_names

    def __len__(self) -> int:
        return len(self._source)

    def measure_changed_share(self) -> float:
        return average(self._source != self._adapted)

    def measure_unfamiliar_share(self) -> float:
        return average(self._unfamiliar > 0.5)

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
