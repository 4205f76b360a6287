"""One flow of related images, with its own bank, method and learner."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from acclimate.bank import Bank, LearnedView, State
from acclimate.bank.reference import Reference
from acclimate.bank.search import Search, search_torch
from acclimate.classifiers.labels import Labels
from acclimate.engines.encoder import Encoded
from acclimate.engines.renormaliser import Renormaliser
from acclimate.learners.guard import SECOND_OPINION, Record
from acclimate.learners.online import CreateLearner, OnlineLearning, Sample
from acclimate.methods import Method, find_method
from acclimate.options import BANK_CAPACITY, NO_LEARNER, StreamSettings
from acclimate.signals import Monitor
from acclimate.signals.recent_answers import measure_accuracy
from acclimate.streams.answers import Answers
from acclimate.streams.renormalisation import Renormalisation
from acclimate.streams.thumbnails import Thumbnails
from acclimate.types import MeasuredAccuracy, Neighbour, StreamInfo

# Bounds the memory that a method needs for one call.
_LARGEST_PART = 256
_NEIGHBOURS_SHOWN = 10
# The Python objects around the tensors.
_BYTES_A_STREAM, _BYTES_AN_ID = 16_384, 200


class _MethodKey(NamedTuple):
    name: str
    learned: bool
    """Whether it reads the learner's outputs."""

    @property
    def part(self) -> str:
        return f"{'learned-method' if self.learned else 'method'}/{self.name}"


@dataclass(frozen=True)
class StreamConfig:
    """What all of a server's streams are made from."""

    defaults: StreamSettings
    bank_capacity: int = BANK_CAPACITY
    search: Search = search_torch
    class_names: Sequence[str] = ()
    create_learner: CreateLearner | None = None
    reference: Reference | None = None
    renormaliser: Renormaliser | None = None


class Stream:
    def __init__(self, name: str, config: StreamConfig) -> None:
        self.name, self._config = name, config
        self.bank = Bank(config.bank_capacity, config.reference)
        self.methods: dict[_MethodKey, Method] = {}
        self.learning: OnlineLearning | None = None
        self.renormalisation = config.renormaliser and Renormalisation(
            self.bank, config.renormaliser
        )
        self.monitor = Monitor(self.bank, config.class_names)
        self.thumbnails = Thumbnails()
        self.images = self.changed = 0
        self.measured_accuracy: MeasuredAccuracy | None = None
        self.overrides: dict[str, Any] = {}
        self.settings = StreamSettings()
        self._unused_learners: dict[str, State] = {}
        """The weights of learners that the server's options have turned off."""
        self._use_overrides({})

    def configure(self, changes: Mapping[str, Any]) -> None:
        """Naming a learner discards what any other has learned."""
        overrides = self.overrides | {n: new for n, new in changes.items() if new is not None}
        if changes.get("shadow") == "default":
            del overrides["shadow"]
        learner = changes.get("learner")
        if learner not in (None, self.settings.learner) and changes.get("learning_rate") is None:
            overrides.pop("learning_rate", None)
        self._use_overrides(overrides)
        if learner:
            self._unused_learners = {}

    def set_labels(self, classes: Mapping[str, int | None]) -> None:
        self.bank.set_labels(classes)
        self.measured_accuracy = measure_accuracy(self.bank)

    def state_dict(self) -> dict[str, State]:
        """By part. The tensors are not copies, but `configure` and `set_labels` leave them be."""
        (notes, tensors), learning = self.bank.state_dict(), self.learning
        settings = dict(vars(self.settings))
        notes |= {
            "method": settings.pop("method"),
            "learning": settings,
            "chosen": sorted(self.overrides.keys() - {"shadow"}),
            "shadow": self.overrides.get("shadow"),
            "images": self.images,
            "changed": self.changed,
            "label_names": self._name_labels(),
        }
        parts = {key.part: method.save() for key, method in self.methods.items()}
        parts |= {f"unused-learner/{name}": each for name, each in self._unused_learners.items()}
        if self.monitor.looked_at:
            parts["monitor"] = self.monitor.state_dict()
        if self.renormalisation and self.bank:
            parts["renormalisation"] = self.renormalisation.state_dict()
        if learning:
            notes |= {"steps": learning.steps, "rollbacks": learning.rollbacks}
            tensors["advantages"] = learning.record.advantages
            if learning.steps:
                parts["learner"] = learning.state_dict()
        return {"head": (notes, tensors)} | {part: each for part, each in parts.items() if each[0]}

    def load_state_dict(self, parts: Mapping[str, State]) -> None:
        """In all that was not set for it, the stream follows today's defaults."""
        head, tensors = parts["head"]
        stored = {"method": head["method"], "shadow": head.get("shadow"), **head["learning"]}
        self._unused_learners = {
            part.partition("/")[2] or stored["learner"]: each
            for part, each in parts.items()
            if part.partition("/")[0] in ("learner", "unused-learner")
        }
        self.methods = {}
        self._use_overrides(
            {name: stored[name] for name in [*head["chosen"], "shadow"] if stored[name] is not None}
        )
        self.bank.load_state_dict(head, {n: t for n, t in tensors.items() if n != "advantages"})
        self.images, self.changed = head["images"], head["changed"]
        self._follow_names({int(at): name for at, name in head["label_names"].items()})
        if not (has_same_learner := stored["learner"] == self.settings.learner):
            self.bank.forget_learned()
        elif self.learning:
            self.learning.rollbacks = head["rollbacks"]
            # After a crash the weights can be older than the record, which then says nothing.
            is_current = self.learning.steps == head["steps"]
            self.learning.record = Record(tensors["advantages"] if is_current else None)
        for name in self._list_used_methods():
            for key in {_MethodKey(name, False), _MethodKey(name, has_same_learner)}:
                if key.part in parts:
                    self.find_method(name, learned=key.learned).load(*parts[key.part])
        if self.renormalisation and "renormalisation" in parts:
            self.renormalisation.load_state_dict(*parts["renormalisation"])
        if "monitor" in parts:
            self.monitor.load_state_dict(*parts["monitor"], self._is_calibrated)

    def count_bytes(self) -> int:
        held = sum(column.nbytes for column in self.bank.columns.values())
        held += sum(method.count_bytes() for method in self.methods.values())
        held += self.learning.count_bytes() if self.learning else 0
        held += sum(t.nbytes for _, each in self._unused_learners.values() for t in each.values())
        held += self.renormalisation.count_bytes() if self.renormalisation else 0
        held += self.monitor.count_bytes() + self.thumbnails.size
        return held + _BYTES_A_STREAM + _BYTES_AN_ID * len(self.bank)

    def describe(self) -> StreamInfo:
        learning = self.learning
        is_learned = bool(learning and learning.in_use)
        method = self.methods.get(_MethodKey(self.settings.method, is_learned))
        return StreamInfo(
            name=self.name,
            bank_size=len(self.bank),
            bank_capacity=self.bank.capacity,
            labels=self.bank.label_count,
            images=self.images,
            changed=self.changed,
            **vars(self.settings),
            steps=learning.steps if learning else 0,
            rollbacks=learning.rollbacks if learning else 0,
            learner_in_use=is_learned,
            predictors=method.list_predictors() if method else ["source"],
            own_shadow=self.overrides.get("shadow"),
            overrides=sorted(self.overrides),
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
            self.monitor.update(self.images + positions[-1] + 1, self._is_calibrated)
            if explain:
                for position, found in zip(positions, self._explain(method, rows), strict=True):
                    neighbours[position] = found
        self.images += len(batch)
        self.changed += int((answers.argmax(1) != source_classes).sum())
        return Answers(answers, neighbours)

    def find_method(self, name: str, *, learned: bool = False) -> Method:
        if (key := _MethodKey(name, learned)) not in self.methods:
            bank = LearnedView(self.bank) if learned else self.bank
            self.methods[key] = find_method(name)(bank, self._config.search)
        return self.methods[key]

    def _answer_part(self, batch: Encoded) -> tuple[Tensor, Method, Tensor]:
        clock, method = self.bank.clock, self.find_method(self.settings.method)
        rows = self.bank.add(batch)
        if self.renormalisation:
            used = map(self.find_method, self._list_used_methods())
            if readers := [each for each in used if each.reads_renormalised]:
                self.renormalisation.observe(
                    rows,
                    batch.crops,
                    clock,
                    wanted=any(each.wants_renormalised for each in readers),
                    in_use=any("renormalised" in each.list_predictors() for each in readers),
                )
        answers = method.predict(rows)
        # The frozen model's, so that a learner has no say in which rows the bank keeps.
        self.bank.note_answers(rows, answers)
        if not self.learning:
            return rows, method, answers
        second = self.find_method(SECOND_OPINION)
        opinions = answers if second is method else second.predict(rows)
        outputs = self.learning.observe(self._list_samples(batch, rows, opinions, clock))
        if not self.learning.in_use:
            return rows, method, answers
        self.bank.note_learned(rows, *outputs)
        method = self.find_method(self.settings.method, learned=True)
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

    @property
    def _is_calibrated(self) -> bool:
        return find_method(self.settings.method).is_calibrated

    def _use_overrides(self, overrides: dict[str, Any]) -> None:
        settings, create = self._config.defaults.override(overrides), self._config.create_learner
        if settings.learner != self.settings.learner:
            is_on = settings.learner != NO_LEARNER
            self.learning = OnlineLearning(create, settings) if is_on and create else None
            self.bank.forget_learned()
            self.methods = {key: each for key, each in self.methods.items() if not key.learned}
        self.overrides, self.settings = overrides, settings
        if self.learning:
            self.learning.settings = settings
            if learned := self._unused_learners.pop(settings.learner, None):
                self.learning.load_state_dict(*learned)
        used = self._list_used_methods()
        self.methods = {key: each for key, each in self.methods.items() if key.name in used}

    def _list_used_methods(self) -> set[str]:
        return {self.settings.method, SECOND_OPINION} if self.learning else {self.settings.method}

    def _name_labels(self) -> dict[int, str]:
        """The name of each class that has been given as feedback."""
        names, bank = self._config.class_names, self.bank
        given = bank.label[bank.is_labelled].unique().tolist() if bank.label_count and names else []
        return {index: names[index] for index in given}

    def _follow_names(self, former: Mapping[int, str]) -> None:
        """Labels are stored as indices, and the user may since have reordered the names."""
        if labelled := self._name_labels():
            moves, old = Labels(self._config.class_names).follow(former, labelled), self.bank.label
            self.bank.replace_labels(old.new_tensor([moves.get(at, at) for at in old.tolist()]))
        self.measured_accuracy = measure_accuracy(self.bank)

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
