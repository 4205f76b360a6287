"""One flow of related images, with its own bank, method and learner."""

import copy
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from acclimate.bank import Bank, State
from acclimate.bank.answer_log import AnswerLog
from acclimate.bank.reference import Reference
from acclimate.bank.search import Search, search_torch
from acclimate.bank.views import LearnedView
from acclimate.classifiers.labels import Labels
from acclimate.engines.encoder import Encoded
from acclimate.engines.renormaliser import Renormaliser
from acclimate.errors import SettingError
from acclimate.learners.guard import SECOND_OPINION, Record
from acclimate.learners.online import CreateLearner, OnlineLearning, list_samples
from acclimate.methods import Method, find_method
from acclimate.options import BANK_CAPACITY, DEFAULT, NO_LEARNER, Options, StreamSettings
from acclimate.signals import Monitor
from acclimate.signals.audit import Audit
from acclimate.signals.status import find_status, find_trouble
from acclimate.signals.unfamiliarity import find_limit, limit_confidence, measure_unfamiliarity
from acclimate.streams.answers import Answers, list_neighbours
from acclimate.streams.class_settings import CLASS_SETTINGS, ClassSettings
from acclimate.streams.labelling import Labelling
from acclimate.streams.renormalisation import Renormalisation
from acclimate.streams.shortcut import Routes, Shortcut
from acclimate.streams.snapshot import Snapshot
from acclimate.streams.student import Tuning
from acclimate.streams.thumbnails import Thumbnails
from acclimate.types import MeasuredAccuracy, Neighbour, StreamInfo

# Bounds the memory that a method needs for one call.
_LARGEST_PART = 256
# The Python objects around the tensors.
_BYTES_A_STREAM = 16_384


class _MethodKey(NamedTuple):
    name: str
    learned: bool
    """Whether it reads the learner's outputs."""

    @property
    def part(self) -> str:
        return f"{'learned-method' if self.learned else 'method'}/{self.name}"


class _Reading(NamedTuple):
    """What a method made of some rows of a bank."""

    bank: Bank
    rows: Tensor
    method: Method
    probabilities: Tensor
    unfamiliarity: Tensor

    @classmethod
    def of(cls, bank: Bank, rows: Tensor, method: Method, probabilities: Tensor) -> Self:
        scores = measure_unfamiliarity(bank, rows, probabilities.argmax(1))
        return cls(bank, rows, method, probabilities, scores)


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
    answers_kept: int = Options.answers_kept
    shortcut: Tuning | None = None
    """With None, every image goes through the extractor."""
    extract: Callable[[Encoded, Sequence[int]], Encoded] = lambda batch, positions: batch
    """Adds the generic features that these images of a batch lack."""


class Stream:
    def __init__(self, name: str, config: StreamConfig) -> None:
        self.name, self._config = name, config
        self.bank = Bank(config.bank_capacity, config.reference)
        self.labelling = Labelling(self.bank, AnswerLog(config.answers_kept))
        self.methods: dict[_MethodKey, Method] = {}
        self.learning: OnlineLearning | None = None
        self.renormalisation = self._start_renormalisation()
        self.monitor = Monitor(self.bank, config.class_names)
        self.shortcut = Shortcut(self.bank, config.shortcut or Tuning())
        self.thumbnails = Thumbnails()
        self.images = self.changed = 0
        self.measured_accuracy: MeasuredAccuracy | None = None
        self.harm: str | None = None
        """What the labels showed, if they have put the stream into shadow mode."""
        self._trouble_since: float | None = None
        self._judged_since = 0
        """The bank's clock when the user last overruled that."""
        self.snapshot: Snapshot | None = None
        """While it is frozen, answers come from this, and its own bank serves only the signals."""
        self.copy_of: str | None = None
        self.overrides: dict[str, Any] = {}
        self.settings = StreamSettings()
        self.class_settings = ClassSettings(len(config.class_names))
        self._unused_learners: dict[str, State] = {}
        """The weights of learners that the server's options have turned off."""
        self._use_overrides({})

    def configure(self, changes: Mapping[str, Any], labels: Labels | None = None) -> None:
        """Naming a learner discards what any other has learned."""
        given = {name: new for name, new in changes.items() if new is not None}
        known = self.class_settings.change(given, labels or Labels(self._config.class_names))
        is_frozen = given.pop("frozen", bool(self.snapshot))
        overrides = self.overrides | {n: new for n, new in given.items() if n not in CLASS_SETTINGS}
        if given.get("shadow") == DEFAULT:
            del overrides["shadow"]
        learner = given.get("learner")
        if learner not in (None, self.settings.learner) and "learning_rate" not in given:
            overrides.pop("learning_rate", None)
        if is_frozen and self.snapshot:
            self._check_unchanged(self._config.defaults.override(overrides), known)
        self._use_overrides(overrides)
        if learner:
            self._unused_learners = {}
        if known.classes != self.class_settings.classes:
            self.methods = {}
        self.class_settings, self.monitor.classes = known, known.classes
        if self.harm and given.get("shadow", True) is not True:
            self.harm, self._judged_since = None, self.bank.clock
        if is_frozen and not self.snapshot:
            # Or a restart with other options would change its answers.
            pinned = ("method", "learner", "guard") if self.learning else ("method", "learner")
            self.overrides |= {name: getattr(self.settings, name) for name in pinned}
            self.snapshot = self._take_snapshot().detach()
        self.snapshot = self.snapshot if is_frozen else None
        self._note_trouble()

    def copy_from(self, name: str, parts: Mapping[str, State]) -> None:
        """Takes over what another stream has learned, and its settings, but not its record."""
        shadow = self.overrides.get("shadow")
        self.load_state_dict(parts)
        self.copy_of, self.images, self.changed = name, 0, 0
        # What did harm there would do harm here, so that stays, and with it shadow mode.
        self.harm = self.harm and f"{self.harm}, in the stream that this one was copied from"
        self.measured_accuracy = None
        self.bank.disown_rows()
        self.labelling.log.keep_only_names()
        self.monitor.restart()
        self.configure({"shadow": None if self.harm else shadow})

    def copy_state(self) -> dict[str, State]:
        return copy.deepcopy(self.state_dict())

    def set_labels(self, classes: Mapping[str, int | None]) -> None:
        self.labelling.set_labels(classes)
        if not self.bank:
            return
        audit = Audit(self.bank, self.labelling.log.late_table)
        self.measured_accuracy = audit.measure(self._config.class_names)
        costs = self.class_settings.list_costs(self.bank.logits)
        if not self.harm and (harm := audit.find_harm(self._judged_since, costs)):
            self.harm, self.overrides = harm, self.overrides | {"shadow": True}
        self._note_trouble()

    def erase(self, key: str) -> None:
        """Of the image with this id or name, only its part in means and weights stays."""
        (entry,) = self.labelling.identify([key])
        self.bank.remove(entry.id)
        self.labelling.log.erase(entry.id)
        self.thumbnails.jpegs.pop(entry.id, None)
        self.snapshot = self.snapshot and self.snapshot.without(entry.id)
        self.methods = {}
        self.shortcut.discard()
        if self.learning:
            self.learning.drop_gathered()
        if not self.bank:
            self.monitor = Monitor(self.bank, self._config.class_names, self.monitor.classes)
            self.monitor.looked_at = self.images
        self._measure_accuracy()

    def draw_audit(self, count: int) -> list[int]:
        """Rows whose labels would measure the gain."""
        rows = Audit(self.bank).draw(count) if self.bank else []
        self._measure_accuracy()
        return rows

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
            "class_settings": self.class_settings.save(),
            "harm": self.harm,
            "judged_since": self._judged_since,
            "trouble_since": self._trouble_since,
            "copy_of": self.copy_of,
        }
        parts = {key.part: method.save() for key, method in self.methods.items()}
        parts |= {f"unused-learner/{name}": each for name, each in self._unused_learners.items()}
        parts |= self.snapshot.state_dict() if self.snapshot else {}
        parts |= self.labelling.log.state_dict()
        notes["shortcut"], student = self.shortcut.state_dict()
        parts |= student
        if self.bank:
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
        if self.learning and self.learning.steps and "learner" not in parts:
            self._use_overrides({"learner": NO_LEARNER})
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
        self.labelling.log.load_state_dict(parts)
        self.images, self.changed = head["images"], head["changed"]
        self.harm, self._judged_since = head.get("harm"), head.get("judged_since", 0)
        self._trouble_since = head.get("trouble_since")
        self.copy_of, count = head.get("copy_of"), self.class_settings.count
        self.class_settings = ClassSettings.load(count, head.get("class_settings", {}))
        self.snapshot = Snapshot.load(parts, self.bank.reference) if Snapshot.is_in(parts) else None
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
        self.renormalisation = self._start_renormalisation()
        if self.renormalisation and "renormalisation" in parts:
            self.renormalisation.load_state_dict(*parts["renormalisation"])
        monitor = Monitor(self.bank, self._config.class_names, self.class_settings.classes)
        if "monitor" in parts:
            monitor.load_state_dict(*parts["monitor"])
        self.monitor = monitor
        self.shortcut.load_state_dict(head.get("shortcut"), parts)

    def count_bytes(self) -> int:
        held = self.bank.count_bytes() + (self.snapshot.count_bytes() if self.snapshot else 0)
        held += sum(method.count_bytes() for method in self.methods.values())
        held += self.learning.count_bytes() if self.learning else 0
        held += sum(t.nbytes for _, each in self._unused_learners.values() for t in each.values())
        held += self.renormalisation.count_bytes() if self.renormalisation else 0
        held += self.monitor.count_bytes() + self.thumbnails.size + self.labelling.log.count_bytes()
        return held + self.shortcut.count_bytes() + _BYTES_A_STREAM

    def describe(self) -> StreamInfo:
        learning, key, snapshot = self.learning, self._method_in_use, self.snapshot
        method = self.methods.get(key)
        known = self.class_settings.describe(self._config.class_names)
        info = StreamInfo(
            name=self.name,
            bank_size=len(snapshot.bank if snapshot else self.bank),
            bank_capacity=self.bank.capacity,
            labels=self.labelling.count,
            images=self.images,
            changed=self.changed,
            **vars(self.settings),
            steps=learning.steps if learning else 0,
            rollbacks=learning.rollbacks if learning else 0,
            learner_in_use=key.learned,
            predictors=method.list_predictors() if method else ["source"],
            own_shadow=self.overrides.get("shadow"),
            overrides=sorted([*self.overrides, *filter(known.get, known)]),
            signals=self.monitor.signals,
            measured_accuracy=self.measured_accuracy,
            **known,
            frozen=bool(snapshot),
            copy_of=self.copy_of,
        )
        status, reason = find_status(info, self.harm, self.monitor.trust)
        info = replace(info, status=status, reason=reason)
        trouble = find_trouble(info, is_audited=self.bank.audited_at > self.bank.changed_at)
        return replace(
            info, trouble=trouble, trouble_since=self._trouble_since if trouble else None
        )

    def answer(
        self, batch: Encoded, *, explain: bool = False, learn: bool = True, defer: bool = False
    ) -> Answers:
        """Stores the batch, and answers it. Without `learn`, nothing of the stream changes.

        With `defer`, refits that the answers did not need are left for `catch_up`.
        """
        known = self.class_settings
        # An image with a non-finite feature is not stored, and keeps the source's answer.
        own = known.widen(known.narrow(batch.logits).softmax(1))
        neighbours: list[list[Neighbour] | None] = [[] if explain else None for _ in batch.ids]
        answers = Answers(own, neighbours, own.new_ones(len(batch)), known.weigh(own))
        step, looked_at = min(_LARGEST_PART, self.bank.largest_batch), self.monitor.looked_at
        for start in range(0, len(batch), step):
            part = batch.select(range(start, min(len(batch), start + step)))
            routes = self._route(part) if learn and not explain else None
            part = self._config.extract(part, routes.examined if routes else range(len(part)))
            values = own[start : start + step], part.source_features, part.generic_features
            usable = torch.cat(values, 1).isfinite().all(1).nonzero().flatten().tolist()
            if len(usable) < len(part):
                part, routes = part.select(usable), routes and routes.select(usable)
            if positions := [start + at for at in usable]:
                self._answer_part(part, routes, answers, positions, explain=explain, learn=learn)
        if learn:
            self.images += len(batch)
            self.changed += int((answers.classes != batch.logits.argmax(1)).sum())
        if self.monitor.looked_at != looked_at:
            self._note_trouble()
        if learn and not defer:
            self.catch_up()
        return answers

    @property
    def is_behind(self) -> bool:
        return self.shortcut.is_behind or any(each.is_behind for each in self.methods.values())

    def catch_up(self) -> None:
        for method in self.methods.values():
            method.catch_up()
        if self.shortcut.is_behind:
            self.shortcut.refit(self.find_method(self.settings.method), self.class_settings)
            self._review_shortcut()

    def find_method(self, name: str, *, learned: bool = False) -> Method:
        if (key := _MethodKey(name, learned)) not in self.methods:
            self.methods[key] = self._create_method(key, self.bank)
        return self.methods[key]

    @property
    def _method_in_use(self) -> _MethodKey:
        return _MethodKey(self.settings.method, bool(self.learning and self.learning.in_use))

    def _create_method(self, key: _MethodKey, bank: Bank) -> Method:
        view = self.class_settings.view(LearnedView(bank) if key.learned else bank)
        return find_method(key.name)(view, self._config.search)

    def _start_renormalisation(self) -> Renormalisation | None:
        renormaliser = self._config.renormaliser
        return Renormalisation(self.bank, renormaliser) if renormaliser else None

    def _answer_part(
        self,
        batch: Encoded,
        routes: Routes | None,
        answers: Answers,
        positions: list[int],
        *,
        explain: bool,
        learn: bool,
    ) -> None:
        """Fills these positions of `answers`."""
        known = self.class_settings
        if routes:
            reading = self._learn_some(batch, routes)
        elif learn and not self.snapshot:
            reading = self._learn(batch)
        else:
            reading = self._consult(batch)
        bank, rows, method, found, unfamiliarity = reading
        found = known.apply_priors(found, bank)
        answers.merits[positions] = known.weigh(found)
        if method.sharpens:
            limit = find_limit(batch.logits.softmax(1).amax(1), unfamiliarity[:, 1])
            found = known.widen(limit_confidence(known.narrow(found), limit))
        answers.probabilities[positions], answers.unfamiliar[positions] = found, unfamiliarity[:, 0]
        if explain:
            shown = list_neighbours(method.explain(rows), bank.ids)
            for position, some in zip(positions, shown, strict=True):
                answers.neighbours[position] = some
        if learn:
            self._record(batch, reading, answers.select(positions), positions[-1] + 1)
            self._review_shortcut()

    def _route(self, batch: Encoded) -> Routes | None:
        # Labels or settings may have come since the last batch.
        self._review_shortcut()
        return self.shortcut.route(batch)

    def _review_shortcut(self) -> None:
        known, method = self.class_settings, self.methods.get(self._method_in_use)
        # Priors and costs act on small probabilities, which a student knows too roughly.
        is_barred = self.learning or self.snapshot or known.priors or known.costs
        is_allowed = self._config.shortcut and method and method.can_be_imitated and not is_barred
        self.shortcut.review(method if is_allowed else None, known)

    def _renormalise(self, rows: Tensor, crops: Sequence[Tensor], clock: int) -> None:
        used = map(self.find_method, self._list_used_methods())
        if self.renormalisation and (readers := [each for each in used if each.reads_renormalised]):
            self.renormalisation.observe(
                rows,
                crops,
                clock,
                wanted=any(each.wants_renormalised for each in readers),
                in_use=any("renormalised" in each.list_predictors() for each in readers),
            )

    def _learn_some(self, batch: Encoded, routes: Routes) -> _Reading:
        """The student answers the images that were skipped, and the method the others."""
        bank, clock, guess = self.bank, self.bank.clock, routes.guess
        method = self.find_method(self.settings.method)
        rows = bank.add(routes.fill(batch), routes.kinds)
        answers, unfamiliarity = guess.answers.clone(), guess.unfamiliarity.clone()
        if examined := routes.examined:
            self._renormalise(rows[examined], batch.select(examined).crops, clock)
            found = self.class_settings.widen(method.predict(rows[examined]))
            *_, answers[examined], unfamiliarity[examined] = _Reading.of(
                bank, rows[examined], method, found
            )
        bank.note_answers(rows, answers)
        self.shortcut.observe(routes, answers)
        return _Reading(bank, rows, method, answers, unfamiliarity)

    def _learn(self, batch: Encoded) -> _Reading:
        bank, clock, widen = self.bank, self.bank.clock, self.class_settings.widen
        method, rows = self.find_method(self.settings.method), bank.add(batch)
        self._renormalise(rows, batch.crops, clock)
        answers = widen(method.predict(rows))
        # The frozen model's, so that a learner has no say in which rows the bank keeps.
        bank.note_answers(rows, answers)
        if not self.learning:
            return _Reading.of(bank, rows, method, answers)
        second = self.find_method(SECOND_OPINION)
        opinions = answers if second is method else widen(second.predict(rows))
        fresh = rows[bank.is_fresh_since(clock)[rows]]
        outputs = self.learning.observe(list_samples(batch, rows, fresh, answers, opinions))
        if not self.learning.in_use:
            return _Reading.of(bank, rows, method, answers)
        bank.note_learned(rows, *outputs)
        method = self.find_method(self.settings.method, learned=True)
        return _Reading.of(bank, rows, method, widen(method.predict(rows)))

    def _consult(self, batch: Encoded) -> _Reading:
        """Answers from a copy of the bank."""
        snapshot = self.snapshot or self._take_snapshot()
        key = self._method_in_use if snapshot.bank.has_evidence else _MethodKey("source", False)
        bank, rows = snapshot.bank.copy_with(batch)
        if key.learned and self.learning:
            bank.note_learned(
                rows, *self.learning.infer(torch.stack(list(batch.crops)), rows.device)
            )
        method = self._create_method(key, bank)
        method.is_in_sequence = False
        if snapshot.method[0]:
            method.load(*snapshot.method)
        if self.renormalisation and method.wants_renormalised:
            self.renormalisation.infer(bank, rows, batch.crops)
        answers = self.class_settings.widen(method.predict(rows))
        # If a refit was due, a frozen stream pays for it only once.
        snapshot.method = method.save()
        return _Reading.of(bank, rows, method, answers)

    def _take_snapshot(self) -> Snapshot:
        method = self.methods.get(self._method_in_use)
        return Snapshot(self.bank, method.save() if method else ({}, {}))

    def _record(self, batch: Encoded, reading: _Reading, answers: Answers, so_far: int) -> None:
        """Notes the answers for the signals. `so_far` counts the images of this call."""
        bank, rows, looked_at = self.bank, reading.rows, self.monitor.looked_at
        if self.snapshot:
            bank.note_answers(rows := bank.add(batch), reading.probabilities)
        classes = answers.classes
        bank.note_adapted(rows, classes, reading.probabilities.gather(1, classes[:, None])[:, 0])
        bank.unfamiliar[rows], bank.trust[rows] = answers.unfamiliar, reading.method.trust
        self.labelling.note_answers(rows, batch.names)
        self.monitor.update(self.images + so_far)
        if self.monitor.looked_at != looked_at:
            self._measure_accuracy()

    def _note_trouble(self) -> None:
        since = self._trouble_since or round(time.time(), 1)
        self._trouble_since = since if self.describe().trouble else None

    def _measure_accuracy(self) -> None:
        self.measured_accuracy = None
        if self.bank and self.labelling.count:
            audit = Audit(self.bank, self.labelling.log.late_table)
            self.measured_accuracy = audit.measure(self._config.class_names)

    def _check_unchanged(self, settings: StreamSettings, known: ClassSettings) -> None:
        old, new = vars(self.settings) | vars(self.class_settings), vars(settings) | vars(known)
        if changed := [name for name in old if old[name] != new[name]]:
            raise SettingError(
                f"The stream {self.name!r} is frozen: set frozen to false to change {changed[0]}."
            )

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
        """The name of each class that has been given as feedback, or in a setting."""
        names, given = self._config.class_names, self.class_settings.list_named()
        given.update(at for at in self.labelling.log.late_table[:, 3].unique().tolist() if at >= 0)
        for bank in self._list_labelled_banks():
            given.update(bank.label[bank.is_labelled].unique().tolist())
        return {index: names[index] for index in sorted(given)} if names else {}

    def _follow_names(self, former: Mapping[int, str]) -> None:
        """Classes are stored as indices, and the user may since have reordered the names."""
        if named := self._name_labels():
            moves = Labels(self._config.class_names).follow(former, named)
            self.class_settings = self.class_settings.renumber(moves)
            self.labelling.renumber_late(moves)
            for bank in self._list_labelled_banks():
                moved = [moves.get(index, index) for index in bank.label.tolist()]
                bank.replace_labels(bank.label.new_tensor(moved))
        self._measure_accuracy()

    def _list_labelled_banks(self) -> list[Bank]:
        banks = [self.bank, self.snapshot.bank] if self.snapshot else [self.bank]
        return [bank for bank in banks if bank.label_count]
