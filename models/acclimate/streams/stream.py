"""One flow of related images, with its own bank, method and learner."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from acclimate import options
from acclimate.bank import Bank, LearnedBank
from acclimate.bank.search import Search
from acclimate.engines.encoder import Encoded
from acclimate.learners.online import CreateLearner, LearningSettings, OnlineLearning, Sample
from acclimate.methods import Method, create_method
from acclimate.signals import Monitor
from acclimate.signals.recent_answers import measure_accuracy
from acclimate.streams.answers import Answers
from acclimate.streams.thumbnails import Thumbnails
from acclimate.types import MeasuredAccuracy, Neighbour, StreamInfo

# Bounds the memory that a method needs for one call.
_LARGEST_PART = 256
_NEIGHBOURS_SHOWN = 10
_SECOND_OPINION = "consensus"
# The Python objects around the tensors.
_BYTES_A_STREAM, _BYTES_AN_ID = 16_384, 200


class _MethodKey(NamedTuple):
    name: str
    learned: bool
    """Whether it reads the learner's outputs."""


class Stream:
    def __init__(
        self,
        name: str,
        *,
        method: str,
        bank_capacity: int,
        search: Search,
        class_names: Sequence[str] = (),
    ) -> None:
        self.name = name
        self.class_names = class_names
        self.bank = Bank(bank_capacity)
        self.method = method
        self.settings = LearningSettings()
        self.chosen: frozenset[str] = frozenset()
        """The settings that were given for this stream. The others follow the server's."""
        self.learning: OnlineLearning | None = None
        self.images = self.changed = 0
        self.methods: dict[_MethodKey, Method] = {}
        self.shadow: bool | None = None
        """None follows the server."""
        self.monitor = Monitor(self.bank, class_names)
        self.measured_accuracy: MeasuredAccuracy | None = None
        self.thumbnails = Thumbnails()
        self._search = search

    def use_method(self, name: str) -> None:
        self.method = name
        self._drop_unused_methods()

    def use_learner(self, settings: LearningSettings, create: CreateLearner) -> None:
        """Another learner starts from the source's weights. Other changes keep what was learned."""
        if settings.learner != self.settings.learner:
            is_off = settings.learner == options.NO_LEARNER
            self.learning = None if is_off else OnlineLearning(create, settings)
            LearnedBank(self.bank).forget_outputs()
            self.methods = {key: each for key, each in self.methods.items() if not key.learned}
        elif self.learning:
            self.learning.settings = settings
        self.settings = settings
        self._drop_unused_methods()

    def set_labels(self, classes: Mapping[str, int | None]) -> None:
        self.bank.set_labels(classes)
        self.measured_accuracy = measure_accuracy(self.bank)

    def name_labels(self) -> dict[int, str]:
        """The name of each class that has been given as feedback."""
        if not (self.bank.label_count and self.class_names):
            return {}
        given = self.bank.label[self.bank.is_labelled].unique().tolist()
        return {index: self.class_names[index] for index in given}

    def move_labels(self, moves: Mapping[int, int]) -> None:
        labels = self.bank.label
        self.bank.replace_labels(
            labels.new_tensor([moves.get(each, each) for each in labels.tolist()])
        )
        self.measured_accuracy = measure_accuracy(self.bank)

    def remember(self) -> Callable[[], None]:
        """Returns a function that puts the labels and the settings back as they are now."""
        attributes, columns = dict(vars(self)), dict(self.bank.columns)
        labels = self.bank.label.clone() if self.bank else None

        def undo() -> None:
            vars(self).update(attributes)
            self.bank.columns = columns
            if self.learning:
                self.learning.settings = self.settings
            if labels is not None:
                self.bank.replace_labels(labels)

        return undo

    def count_bytes(self) -> int:
        held = sum(column.nbytes for column in self.bank.columns.values())
        held += sum(method.count_bytes() for method in self.methods.values())
        held += self.learning.count_bytes() if self.learning else 0
        held += self.monitor.count_bytes() + self.thumbnails.size
        return held + _BYTES_A_STREAM + _BYTES_AN_ID * len(self.bank)

    def describe(self) -> StreamInfo:
        learning = self.learning
        return StreamInfo(
            name=self.name,
            method=self.method,
            bank_size=len(self.bank),
            bank_capacity=self.bank.capacity,
            labels=self.bank.label_count,
            images=self.images,
            changed=self.changed,
            **vars(self.settings),
            steps=learning.steps if learning else 0,
            rollbacks=learning.rollbacks if learning else 0,
            learner_in_use=bool(learning and learning.in_use),
            shadow=bool(self.shadow),
            own_shadow=self.shadow,
            signals=self.monitor.signals,
            measured_accuracy=self.measured_accuracy,
        )

    def answer(self, batch: Encoded, *, explain: bool = False) -> Answers:
        """Stores the batch, and answers it."""
        neighbours: list[list[Neighbour] | None] = [[] if explain else None for _ in batch.ids]
        answers = batch.logits.softmax(1)
        source_classes = answers.argmax(1)
        # An image with a non-finite feature is not stored, and keeps the source's answer.
        parts = torch.cat([answers, batch.source_features, batch.generic_features], dim=1)
        usable = parts.isfinite().all(1).nonzero().flatten().tolist()
        step = min(_LARGEST_PART, self.bank.largest_batch)
        for start in range(0, len(usable), step):
            positions = usable[start : start + step]
            rows, method, answers[positions] = self._answer_part(batch.select(positions))
            self.bank.note_adapted(rows, answers[positions])
            self.monitor.update(self.images + positions[-1] + 1, self.method)
            if explain:
                for position, found in zip(positions, self._explain(method, rows), strict=True):
                    neighbours[position] = found
        self.images += len(batch)
        self.changed += int((answers.argmax(1) != source_classes).sum())
        return Answers(answers, neighbours)

    def find_method(self, name: str, *, learned: bool = False) -> Method:
        if (key := _MethodKey(name, learned)) not in self.methods:
            bank = LearnedBank(self.bank) if learned else self.bank
            self.methods[key] = create_method(name, bank, self._search)
        return self.methods[key]

    def _answer_part(self, batch: Encoded) -> tuple[Tensor, Method, Tensor]:
        clock, method = self.bank.clock, self.find_method(self.method)
        rows = self.bank.add(batch)
        answers = method.predict(rows)
        # The frozen model's, so that a learner has no say in which rows the bank keeps.
        self.bank.note_answers(rows, answers)
        if not self.learning:
            return rows, method, answers
        second = self.find_method(_SECOND_OPINION)
        opinions = answers if second is method else second.predict(rows)
        outputs = self.learning.observe(self._list_samples(batch, rows, opinions, clock))
        if not self.learning.in_use:
            return rows, method, answers
        LearnedBank(self.bank).note_outputs(rows, *outputs)
        method = self.find_method(self.method, learned=True)
        return rows, method, method.predict(rows)

    def _list_samples(
        self, batch: Encoded, rows: Tensor, opinions: Tensor, clock: int
    ) -> list[Sample]:
        """`clock` is the bank's from before the batch."""
        fresh = set(rows[self.bank.is_fresh_since(clock)[rows]].tolist())
        samples = []
        for at, row in enumerate(rows.tolist()):
            parts = batch.crops[at], batch.logits[at], batch.source_features[at], opinions[at]
            # Copies, or one gathered image would keep its whole batch in memory.
            crop, logits, features, opinion = (each.clone() for each in parts)
            samples.append(Sample(crop, logits, features, opinion, row in fresh))
            fresh.discard(row)
        return samples

    def _drop_unused_methods(self) -> None:
        used = {self.method, _SECOND_OPINION} if self.learning else {self.method}
        self.methods = {key: each for key, each in self.methods.items() if key.name in used}

    def _explain(self, method: Method, rows: Tensor) -> list[list[Neighbour]]:
        say, found = method.explain(rows).topk(min(_NEIGHBOURS_SHOWN, len(self.bank)))
        return [
            [
                Neighbour(self.bank.ids[row], weight)
                for weight, row in zip(*pair, strict=True)
                if weight
            ]
            for pair in zip(normalize(say, p=1).tolist(), found.tolist(), strict=True)
        ]
