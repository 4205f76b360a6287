"""What a stream can tell of itself with no labels. docs/signals.md explains each signal."""

import time
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from acclimate.bank import SAMPLED, Bank, State
from acclimate.signals.drift import DriftDetector, compare_with_reference
from acclimate.signals.estimates import estimate_accuracy
from acclimate.signals.recent_answers import RecentAnswers
from acclimate.types import Drift, Moment, Signals

_IMAGES_A_LOOK = 32
_CHANGE_POINTS_SHOWN = 10
_MOMENTS_KEPT = 256
_BYTES_A_MOMENT = 256


class Monitor:
    """Looks at a stream's bank now and then. `signals` can be read without the stream's lock."""

    def __init__(self, bank: Bank, class_names: Sequence[str], classes: Sequence[int] = ()) -> None:
        self.classes = classes
        """Those that can occur, if the user has said."""
        self.signals: Signals | None = None
        self.history: list[Moment] = []
        self.changes = 0
        self.looked_at = 0
        """The stream's count of images at the last look."""
        self.trust = 0.0
        """The method's, at the last look."""
        self._bank = bank
        self._class_names = class_names
        self._drift = DriftDetector(bank)
        self._change_points: list[int] = []
        self._clock = 0
        """The bank's, at the last look."""
        self._repeated_share = 0.0

    def update(self, images: int) -> None:
        # A young stream's figures move fast, and cost little.
        if images - self.looked_at < min(_IMAGES_A_LOOK, images / 8):
            return
        bank = self._bank
        # Repeats would have ended the shortcut, since they are a change.
        is_unjudged = (bank.arrival >= self._clock) & (bank.route != SAMPLED)
        fresh = int((bank.is_fresh_since(self._clock) | is_unjudged).sum())
        self._repeated_share = round(1 - fresh / (images - self.looked_at), 4)
        self.looked_at, self._clock = images, self._bank.clock
        if self._drift.check():
            self.changes += 1
            self._bank.changed_at = self._bank.clock
            self._change_points = [*self._change_points, images][-_CHANGE_POINTS_SHOWN:]
        self._record(self._summarise())

    def restart(self) -> None:
        """For a copy of a stream, whose images are still compared with the original's."""
        self.signals, self.history, self._change_points = None, [], []
        self.changes = self.looked_at = 0
        self._clock = self._bank.clock

    def count_bytes(self) -> int:
        return _BYTES_A_MOMENT * len(self.history)

    def state_dict(self) -> State:
        drift, tensors = self._drift.state_dict()
        notes = {
            "looked_at": self.looked_at,
            "changes": self.changes,
            "change_points": self._change_points,
            "history": [list(vars(moment).values()) for moment in self.history],
            "watch": drift,
            "clock": self._clock,
            "repeated_share": self._repeated_share,
        }
        return notes, tensors

    def load_state_dict(self, notes: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self.looked_at, self.changes = notes["looked_at"], notes["changes"]
        self._change_points = notes["change_points"]
        self._clock, self._repeated_share = notes["clock"], notes["repeated_share"]
        self.history = [Moment(*values) for values in notes["history"]]
        self._drift.load_state_dict(notes["watch"], tensors)
        if self.looked_at and self._bank:
            self._summarise()

    def _summarise(self) -> Signals:
        recent = RecentAnswers(self._bank, self._class_names)
        self.trust = float(self._bank.trust[recent.rows[-1]])
        distance = round(self._drift.measure(), 4)
        estimated, obstacle = estimate_accuracy(self._bank, recent.sampled, distance, self.classes)
        self.signals = Signals(
            window=len(recent),
            drift=Drift(
                distance, self.changes, self._change_points, *compare_with_reference(self._bank)
            ),
            estimated_accuracy=estimated,
            changed_share=recent.measure_changed_share(),
            class_mix=recent.list_class_mix(),
            commonest_changes=recent.list_commonest_changes(),
            repeated_share=self._repeated_share,
            no_estimate_reason=obstacle,
            unfamiliar_share=recent.measure_unfamiliar_share(),
            skipped_share=recent.measure_skipped_share(),
        )
        return self.signals

    def _record(self, signals: Signals) -> None:
        estimated = signals.estimated_accuracy
        adapted = estimated.adapted if estimated else None
        moment = Moment(
            images=self.looked_at,
            time=round(time.time(), 1),
            drift=signals.drift.distance,
            changed_share=signals.changed_share,
            source_accuracy=estimated.source.accuracy if estimated else None,
            adapted_accuracy=adapted.accuracy if adapted else None,
        )
        self.history = [*self.history[1 - _MOMENTS_KEPT :], moment]
