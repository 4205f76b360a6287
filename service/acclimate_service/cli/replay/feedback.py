"""Simulates a user who labels a few of the images that a stream suggests, sometimes wrongly."""

import random
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from acclimate import SettingError


@dataclass(frozen=True, kw_only=True)
class Feedback:
    feedback_share: float = 0.0
    wrong_share: float = 0.0

    def __post_init__(self) -> None:
        if self.wrong_share and not self.feedback_share:
            raise SettingError("--wrong-labels needs labels to spoil: add --feedback 0.02.")


class Labeller:
    def __init__(self, feedback: Feedback, *, classes: int, seed: int) -> None:
        self._feedback = feedback
        self._classes = classes
        self._rng = random.Random(seed)
        self._truth: dict[str, int] = {}
        self._seen = Counter[str]()

    def watch(self, stream: str, images: Sequence[tuple[str, int | None]]) -> int:
        """Notes the ids and true classes of answered images. Returns how many labels are due."""
        self._truth |= {id_: truth for id_, truth in images if truth is not None}
        before, share = self._seen[stream], self._feedback.feedback_share
        self._seen[stream] += len(images)
        return int(share * self._seen[stream]) - int(share * before)

    def label(self, ids: Iterable[str]) -> dict[str, int]:
        labels = {id_: self._truth[id_] for id_ in ids if id_ in self._truth}
        for id_, truth in labels.items():
            if self._rng.random() < self._feedback.wrong_share:
                labels[id_] = (truth + self._rng.randrange(1, self._classes)) % self._classes
        return labels
