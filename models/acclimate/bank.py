"""A stream's bounded memory: features and source outputs, no pixels."""

from collections.abc import Mapping

import torch
from torch import Tensor

from acclimate.encoder import Encoded
from acclimate.errors import FeedbackError
from acclimate.retention import choose_evicted, limit_labels

UNLABELLED = -1

# A row nearer to an earlier one than this share of the mean distance between rows is an echo.
_ECHO_DISTANCE = 0.15
_LOWEST_LOGIT = -80.0


class Column:
    """One tensor of the bank, read as far as its rows are in use."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, bank: "Bank", owner: type) -> Tensor:
        return bank.columns[self._name][: len(bank)]


class Bank:
    """Rows keep their numbers until they are evicted. An image is stored once."""

    logits = Column()
    """[rows, classes], from the source."""
    source_features = Column()
    generic_features = Column()
    arrival = Column()
    """The `clock` when the row was stored."""
    last_posted = Column()
    """The `clock` when its image was last posted."""
    novelty = Column()
    """Cosine distance to the nearest earlier row."""
    is_echo = Column()
    """A near-duplicate of an earlier row: it is answered, but is no evidence of its own."""
    answer = Column()
    """The class that the row was last answered with."""
    confidence = Column()
    reliability = Column()
    """The source's own probability for that answer."""
    label = Column()
    """The class given as feedback, or UNLABELLED."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.ids: list[str] = []
        self.columns: dict[str, Tensor] = {}
        self.clock = 0
        """Counts the rows ever stored."""
        self.label_count = 0
        self.label_revision = 0
        self._rows: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def largest_batch(self) -> int:
        return max(1, self.capacity // 4)

    def newest(self, count: int) -> Tensor:
        """Up to `count` rows that are not echoes, in order of arrival."""
        rows = (~self.is_echo).nonzero().flatten()
        return rows[self.arrival[rows].argsort()][-count:]

    def votes(self, rows: Tensor) -> Tensor:
        """Rows of any shape to their class probabilities: the feedback's, or else the source's."""
        return self.apply_labels(rows, self.logits[rows].softmax(-1))

    def apply_labels(self, rows: Tensor, probabilities: Tensor) -> Tensor:
        """Replaces the probabilities of the rows that have a label."""
        labels = self.label[rows][..., None]
        classes = torch.arange(probabilities.shape[-1], device=rows.device)
        return torch.where(labels == UNLABELLED, probabilities, (classes == labels).float())

    def add(self, batch: Encoded) -> Tensor:
        """Stores at most `largest_batch` finite images, and returns the row of each."""
        new = {id_: at for at, id_ in enumerate(batch.ids) if id_ not in self._rows}
        if new:
            kept = [self._rows[id_] for id_ in batch.ids if id_ in self._rows]
            self._store(batch.select(list(new.values())), kept)
        rows = torch.tensor([self._rows[id_] for id_ in batch.ids], device=batch.logits.device)
        self.last_posted[rows] = self.clock
        return rows

    def note_answers(self, rows: Tensor, answers: Tensor) -> None:
        self.confidence[rows], self.answer[rows] = answers.max(1)
        backing = self.logits[rows].softmax(1).gather(1, self.answer[rows, None])
        self.reliability[rows] = backing.flatten()

    def pin(self, classes: Mapping[str, int | None]) -> None:
        """Sets or withdraws the labels of stored images: all of them, or none."""
        missing = [id_[:64] for id_ in classes if id_ not in self._rows]
        if missing:
            raise FeedbackError(
                f"Unknown or evicted id {', '.join(map(repr, missing[:5]))}"
                f"{f' and {len(missing) - 5} more' if len(missing) > 5 else ''}: "
                "post the image to this stream again, then label it."
            )
        if not classes:
            return
        labels = self.label.clone()
        labels[[self._rows[id_] for id_ in classes]] = labels.new_tensor(
            [UNLABELLED if index is None else index for index in classes.values()]
        )
        count = int((labels != UNLABELLED).sum())
        if count > limit_labels(self.capacity):
            raise FeedbackError(
                f"A stream holds at most {limit_labels(self.capacity)} labels: "
                "withdraw some, or raise the bank's capacity."
            )
        self.label[:] = labels
        self.label_count = count
        self.label_revision += 1

    def _store(self, batch: Encoded, kept: list[int]) -> None:
        confidence, answer = batch.logits.softmax(1).max(1)
        values = {
            "logits": (batch.logits - batch.logits.amax(1, keepdim=True)).clamp_min(_LOWEST_LOGIT),
            "source_features": batch.source_features.half(),
            "generic_features": batch.generic_features,
            "arrival": self.clock + torch.arange(len(batch), device=answer.device),
            "last_posted": torch.zeros_like(answer),
            "novelty": self._measure_novelty(batch.generic_features),
            "is_echo": torch.zeros_like(answer, dtype=torch.bool),
            "answer": answer,
            "confidence": confidence,
            "reliability": confidence,
            "label": torch.full_like(answer, UNLABELLED),
        }
        rows = self._claim_rows(list(batch.ids), kept)
        for name, value in values.items():
            self.columns[name] = self.grow(self.columns.get(name, value[:0]))
            self.columns[name][rows] = value
        self.clock += len(batch)
        self._mark_echoes()

    def grow(self, column: Tensor) -> Tensor:
        """Makes room for every row. Columns double, so that a quiet stream stays small."""
        if len(column) >= len(self):
            return column
        extra = min(self.capacity, 2 * len(self)) - len(column)
        return torch.cat([column, column.new_zeros(extra, *column.shape[1:])])

    def _measure_novelty(self, features: Tensor) -> Tensor:
        earlier = torch.ones(len(features), len(features), device=features.device).tril(-1).bool()
        nearest = (features @ features.T).where(earlier, -1).amax(1)
        if self.ids:
            # Echoes are left out, or a slowly changing scene would be one endless echo.
            stored = (features @ self.generic_features.T).masked_fill_(self.is_echo, -1)
            nearest = nearest.maximum(stored.amax(1))
        return 1 - nearest

    def _mark_echoes(self) -> None:
        """Judged anew each time, since a stream's first frames do not tell how varied it is."""
        counted = (~self.is_echo).float()
        mean_distance = 1 - (counted @ self.generic_features / counted.sum()).square().sum()
        self.is_echo[:] = self.novelty < _ECHO_DISTANCE * mean_distance
        self.is_echo[self.novelty.argmax()] = False

    def _claim_rows(self, ids: list[str], kept: list[int]) -> list[int]:
        free = list(range(len(self), min(self.capacity, len(self) + len(ids))))
        evicted = []
        if len(ids) > len(free):
            protected = self.label != UNLABELLED
            protected[kept] = True
            evicted = choose_evicted(self, len(ids) - len(free), protected).tolist()
        for row in evicted:
            del self._rows[self.ids[row]]
        self.ids += [""] * len(free)
        for id_, row in zip(ids, free + evicted, strict=True):
            self.ids[row], self._rows[id_] = id_, row
        return free + evicted
