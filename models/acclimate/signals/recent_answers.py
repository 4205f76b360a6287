"""What the answers given to a stream's latest images add up to."""

from collections import Counter
from collections.abc import Sequence

from acclimate.bank import SKIPPED, Bank
from acclimate.signals.audit import average
from acclimate.signals.unfamiliarity import UNFAMILIAR
from acclimate.types import Change, ClassShare

WINDOW = 256
_CLASSES_SHOWN, _CHANGES_SHOWN = 10, 5


class RecentAnswers:
    def __init__(self, bank: Bank, class_names: Sequence[str]) -> None:
        # A copy of a stream has rows that it was never sent.
        is_own = bank.last_posted >= min(bank.own_since + 1, bank.clock)
        rows, sampled = bank.last_posted.argsort(stable=True)[-WINDOW:], bank.latest_sampled(WINDOW)
        self.rows = rows = rows[is_own[rows]]
        self.sampled = sampled[is_own[sampled]]
        """As many rows of which each has generic features of its own, and was picked at random."""
        self._is_skipped = bank.route[rows] == SKIPPED
        self._source, self._adapted = bank.logits[rows].argmax(1), bank.adapted[rows]
        self._unfamiliar = bank.unfamiliar[rows]
        self._class_names = class_names

    def __len__(self) -> int:
        return len(self._source)

    def measure_changed_share(self) -> float:
        return average(self._source != self._adapted)

    def measure_unfamiliar_share(self) -> float:
        return average(self._unfamiliar > UNFAMILIAR)

    def measure_skipped_share(self) -> float:
        return average(self._is_skipped)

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
