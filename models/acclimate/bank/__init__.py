"""A stream's bounded memory: features and source outputs, no pixels."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from acclimate.bank.probe import Probe
from acclimate.bank.reference import Reference
from acclimate.bank.retention import choose_evicted, limit_labels
from acclimate.classifiers.labels import Labels
from acclimate.engines.encoder import Encoded
from acclimate.errors import FeedbackError
from acclimate.types import StoredImage

if TYPE_CHECKING:
    from acclimate.bank.views import BankView

type State = tuple[dict[str, Any], dict[str, Tensor]]
"""What a part of a stream remembers: notes fit for JSON, and tensors."""
UNLABELLED = _UNANSWERED = -1
OF_NO_CLASS = -2
"""A label that says that an image is of none of the model's classes."""
SAMPLED, CHOSEN, SKIPPED = range(3)
"""The extractor ran on an image whatever it showed; or because it was in doubt; or not at all."""

# A near-duplicate is nearer to an earlier row than this share of the mean distance between rows.
_DUPLICATE_DISTANCE = 0.15
# The novelty of a row that was carried over from another model.
_CARRIED = -1.0
# Until similar images show otherwise, the new model is taken to have such a row's label right.
_CARRIED_MARGIN, _STAND_INS = 5.0, 4
# A change is noticed within this many images, and a student's guesses about those are wrong.
_IMAGES_TO_NOTICE = 200
_LOWEST_LOGIT = -80.0
_NOTED = ("capacity", "clock", "label_revision", "ids")
# Format 1 has none of these, and each starts at zero.
_NOTED_LATER = ("changed_at", "own_since", "audited_at")
_LATER_COLUMNS = {
    "revision": torch.int32,
    "unfamiliar": torch.float32,
    "trust": torch.float32,
    "reference_distance": torch.float32,
    "is_unknown": torch.bool,
    "audit_share": torch.float32,
    "audit_place": torch.int32,
    "route": torch.int8,
}
# The Python objects around a row.
_BYTES_AN_ID = 200
LEARNED = {"logits": "learned_logits", "source_features": "learned_features"}


def read_label(label: str | int, labels: Labels) -> int:
    """As a user gives it, to what a bank holds."""
    return OF_NO_CLASS if labels.is_unknown(label) else labels.index(label)


class Column:
    """One tensor of the bank, read as far as its rows are in use."""

    def __init__(self, name: str = "") -> None:
        self._name = name

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = self._name or name

    def __get__(self, bank: BankView, owner: type) -> Tensor:
        return bank.columns[self._name][: len(bank)]


class Bank:
    """Rows keep their numbers until they are evicted. An image is stored once."""

    logits = Column()
    """[rows, classes], from the source."""
    renormalised_logits = Column()
    """From the source with the stream's BatchNorm statistics, or NaN where that was not run."""
    source_features = Column()
    generic_features = Column()
    arrival = Column()
    """The `clock` when the row was stored."""
    last_posted = Column()
    """The `clock` when its image was last posted."""
    novelty = Column()
    """Cosine distance to the nearest earlier row."""
    is_near_duplicate = Column("is_echo")
    """Such a row is answered, but is no evidence of its own. So is any that was not sampled."""
    route = Column()
    """SAMPLED, CHOSEN or SKIPPED. A skipped row's generic features are a student's guess."""
    answer = Column()
    """The class that the method last gave the row, from the frozen model's outputs."""
    confidence = Column()
    reliability = Column()
    """The source's own probability for that answer."""
    adapted = Column()
    """The last adapted answer from before the row had a label, a learner's part included."""
    adapted_confidence = Column()
    first_adapted = Column()
    """The adapted answer when the image was first posted, or _UNANSWERED until it has one."""
    label = Column()
    """The class given as feedback, or UNLABELLED."""
    is_unknown = Column()
    """Whether feedback says that it is of no class. It then has no `label`."""
    unfamiliar = Column()
    """From 0 to 1, as in its last prediction."""
    trust = Column()
    """The method's, when it last answered the row."""
    reference_distance = Column()
    """From the nearest reference images, as a multiple of their own. 0 if there were none."""
    audit_share = Column()
    """If it was drawn for an audit, the share of changed answers at that time; or else 0."""
    audit_place = Column()
    """Its place in the order in which rows were drawn."""
    revision = Column()
    """Rises whenever the row's logits or features change, so that a store knows what to write."""

    def __init__(self, capacity: int, reference: Reference | None = None) -> None:
        self.capacity = capacity
        self.reference = reference
        """Shared by all streams, so it is neither stored with one nor counted in its bytes."""
        self.ids: list[str] = []
        self.columns: dict[str, Tensor] = {}
        self.clock = 0
        """Counts the rows ever stored."""
        self.changed_at = 0
        """The `clock` when the images were last found to have changed."""
        self.own_since = 0
        """The rows from before this `clock` were copied from another stream."""
        self.audited_at = 0
        """The `clock` when rows were last drawn for an audit."""
        self.label_count = self.unknown_count = 0
        self.label_revision = 0
        self._rows: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self.ids)

    def __contains__(self, id_: str) -> bool:
        return id_ in self._rows

    @property
    def has_evidence(self) -> bool:
        return bool(self) and not self.is_near_duplicate.all()

    @property
    def is_labelled(self) -> Tensor:
        return self.label != UNLABELLED

    @property
    def is_corrected(self) -> Tensor:
        return self.is_labelled & (self.label != self.first_adapted)

    @property
    def is_awaited(self) -> Tensor:
        """Drawn for an audit, and still without a label."""
        return (self.audit_share > 0) & ~(self.is_labelled | self.is_unknown)

    @property
    def probe(self) -> Probe | None:
        return Probe.find(self.reference)

    @property
    def is_renormalised(self) -> bool:
        return "renormalised_logits" in self.columns

    @property
    def largest_batch(self) -> int:
        return max(1, self.capacity // 4)

    def is_fresh_since(self, clock: int) -> Tensor:
        """A mask of the rows that have arrived since then, and are no near-duplicates."""
        return (self.arrival >= clock) & ~self.is_near_duplicate

    def has_renormalised(self, rows: Tensor) -> Tensor:
        return ~self.renormalised_logits[rows, 0].isnan() if self.is_renormalised else rows < 0

    def newest(self, count: int) -> Tensor:
        """Up to `count` rows that are no near-duplicates, in order of arrival."""
        rows = (~self.is_near_duplicate).nonzero().flatten()
        return rows[self.arrival[rows].argsort()][-count:]

    def latest_sampled(self, count: int) -> Tensor:
        """Up to `count` rows, near-duplicates too, in the order in which they were last posted."""
        rows = self.last_posted.argsort(stable=True)
        return rows[self.route[rows] == SAMPLED][-count:]

    def apply_labels(self: BankView, rows: Tensor, probabilities: Tensor) -> Tensor:
        """Replaces the probabilities of the rows that have a label."""
        labels = self.label[rows][..., None]
        classes = torch.arange(probabilities.shape[-1], device=rows.device)
        return torch.where(labels == UNLABELLED, probabilities, (classes == labels).float())

    def add(self, batch: Encoded, routes: Sequence[int] = ()) -> Tensor:
        """Stores at most `largest_batch` finite images, and returns the row of each."""
        new = {id_: at for at, id_ in enumerate(batch.ids) if id_ not in self._rows}
        known = {id_: at for at, id_ in enumerate(batch.ids) if id_ in self._rows}
        routes = routes or [SAMPLED] * len(batch)
        if known:
            self._refresh(batch.select(list(known.values())))
        if examined := [at for at in known.values() if routes[at] != SKIPPED]:
            self._replace_guesses(batch.select(examined))
        if positions := list(new.values()):
            kept = [self._rows[id_] for id_ in known]
            self._store(batch.select(positions), kept, [routes[at] for at in positions])
        rows = self.find_rows(batch.ids)
        self.last_posted[rows] = self.clock
        return rows

    def copy_with(self, batch: Encoded) -> tuple[Bank, Tensor]:
        """A copy that also holds the batch, as rows that are no evidence; and those rows."""
        values = self._list_values(batch) | {"is_echo": batch.logits.new_ones(len(batch)).bool()}
        notes, held = self.state_dict()
        notes |= {"ids": [*self.ids, *batch.ids], "clock": self.clock + len(batch)}
        columns = {n: torch.cat([held.get(n, new[:0]), new]) for n, new in values.items()}
        (bank := Bank(self.capacity, self.reference)).load_state_dict(notes, columns)
        return bank, len(self) + torch.arange(len(batch), device=batch.logits.device)

    def count_bytes(self) -> int:
        return sum(each.nbytes for each in self.columns.values()) + _BYTES_AN_ID * len(self)

    def find_rows(self, ids: Sequence[str]) -> Tensor:
        return self.arrival.new_tensor([self._rows[id_] for id_ in ids])

    def note_answers(self, rows: Tensor, answers: Tensor) -> None:
        self.confidence[rows], self.answer[rows] = answers.max(1)
        backing = self.logits[rows].softmax(1).gather(1, self.answer[rows, None])
        self.reliability[rows] = backing.flatten()

    def note_adapted(self, rows: Tensor, answer: Tensor, confidence: Tensor) -> None:
        blind = ~self.is_labelled[rows]
        self.adapted_confidence[rows] = confidence.where(blind, self.adapted_confidence[rows])
        self.adapted[rows] = answer.where(blind, self.adapted[rows])
        first = self.first_adapted[rows]
        self.first_adapted[rows] = answer.where(first == _UNANSWERED, first)

    def describe_rows(self, rows: Sequence[int]) -> list[StoredImage]:
        if not rows:
            return []
        index = list(rows)
        columns = self.logits[index].argmax(1), self.adapted[index], self.label[index]
        return [
            StoredImage(self.ids[row], source, adapted, None if label == UNLABELLED else label)
            for row, (source, adapted, label) in zip(
                rows, torch.stack(columns, 1).tolist(), strict=True
            )
        ]

    def read_labels(self) -> Tensor:
        """A copy of `label`, with `OF_NO_CLASS` for the images labelled unknown."""
        return self.label.masked_fill(self.is_unknown, OF_NO_CLASS)

    def set_labels(self, classes: Mapping[str, int | None]) -> None:
        """Sets or withdraws the labels of stored images: all of them, or none."""
        if not classes:
            return
        labels = self.read_labels()
        labels[[self._rows[id_] for id_ in classes]] = labels.new_tensor(
            [UNLABELLED if index is None else index for index in classes.values()]
        )
        if (labels != UNLABELLED).sum() > limit_labels(self.capacity):
            raise FeedbackError(
                f"A stream holds at most {limit_labels(self.capacity)} labels: "
                "withdraw some, or raise the bank's capacity."
            )
        self.replace_labels(labels.clamp_min(UNLABELLED))
        self.columns["is_unknown"] = labels == OF_NO_CLASS
        self.unknown_count = int(self.is_unknown.sum())
        self.note_drawn([self._rows[id_] for id_, index in classes.items() if index is None], 0)

    def note_drawn(self, rows: Sequence[int], share: float) -> None:
        """In the order of the draw. A `share` of 0 takes them out of the audit."""
        # New tensors, as for the labels.
        self.columns |= {n: self.columns[n].clone() for n in ("audit_share", "audit_place")}
        self.audit_share[list(rows)] = share
        if share:
            places = self.audit_place.new_tensor(range(1, len(rows) + 1))
            self.audit_place[list(rows)] = self.audit_place.max() + places
            self.audited_at = self.clock

    def disown_rows(self) -> None:
        """They stay as evidence, but no longer count as this stream's images."""
        self.own_since = self.clock
        if self:
            self.note_drawn(range(len(self)), 0)

    def remove(self, id_: str) -> None:
        """The last row takes its place. The old tensors stay as they are."""
        if (row := self._rows.get(id_)) is None:
            return
        order = [len(self) - 1 if at == row else at for at in range(len(self) - 1)]
        notes, columns = self.state_dict()
        columns = {name: each[order] for name, each in columns.items()} if order else {}
        if row < len(order):
            columns["revision"][row] = self.revision.max() + 1
        notes |= {"ids": [self.ids[at] for at in order], "label_revision": self.label_revision + 1}
        self.load_state_dict(notes, columns)
        if self and not self.has_evidence:
            self._mark_near_duplicates()

    def carry_over(self, moves: Mapping[int, int], classes: int, width: int) -> None:
        """For another model, of which the rows have no outputs. `moves` renumbers the labels."""
        self.changed_at = self.clock
        self.disown_rows()
        if not self:
            return
        moved = self.label.new_tensor([moves.get(at, at) for at in self.label.tolist()])
        answer, generic = moved.clamp_min(0), self.generic_features
        logits = _CARRIED_MARGIN * one_hot(answer, classes) * (moved >= 0)[:, None]
        kept = {name: self.columns[name][: len(self)] for name in ("arrival", "last_posted")}
        kept["is_unknown"] = self.is_unknown | (moved == OF_NO_CLASS)
        kept["label"] = moved.clamp_min(UNLABELLED)
        kept["first_adapted"] = answer.masked_fill(self.is_corrected, _UNANSWERED)
        self.columns = {}
        batch = Encoded(self.ids, logits, generic.new_zeros(len(generic), width), generic)
        values = self._list_values(batch, torch.full_like(generic[:, 0], _CARRIED)) | kept
        self.columns = {name: each.clone() for name, each in values.items()}
        self.is_near_duplicate.fill_(True)

    def replace_labels(self, labels: Tensor) -> None:
        if not labels.equal(self.label):
            # A new tensor, so that an earlier `state_dict` still holds the old labels.
            self.columns["label"] = labels
            self.label_count = int(self.is_labelled.sum())
            self.label_revision += 1

    def note_learned(self, rows: Tensor, logits: Tensor, features: Tensor) -> None:
        """A row that gets no outputs of a learner, or no finite ones, keeps the frozen model's."""
        if "learned_logits" not in self.columns:
            self.columns |= {new: self.columns[old].clone() for old, new in LEARNED.items()}
            self.revision.add_(1)
        finite = (logits.sum(1) + features.sum(1)).isfinite()
        self.columns["learned_logits"][rows[finite]] = _level(logits[finite])
        self.columns["learned_features"][rows[finite]] = normalize(features[finite]).half()
        self.revision[rows] += 1

    def note_renormalised(self, rows: Tensor, logits: Tensor) -> None:
        if not self.is_renormalised:
            self.columns["renormalised_logits"] = torch.full_like(self.columns["logits"], torch.nan)
        finite = logits.sum(1).isfinite()
        self.renormalised_logits[rows[finite]] = _level(logits[finite])
        self.revision[rows] += 1

    def forget_learned(self) -> None:
        self.columns = {n: each for n, each in self.columns.items() if n not in LEARNED.values()}

    def state_dict(self) -> State:
        notes = {name: getattr(self, name) for name in (*_NOTED, *_NOTED_LATER)}
        return notes, {name: column[: len(self)] for name, column in self.columns.items()}

    def load_state_dict(self, notes: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        for name in _NOTED:
            setattr(self, name, notes[name])
        for name in _NOTED_LATER:
            setattr(self, name, notes.get(name, 0))
        self.columns = columns = dict(tensors)
        self._rows = {id_: row for row, id_ in enumerate(self.ids)}
        self.label_count = int(self.is_labelled.sum()) if self else 0
        # In format 1, these columns may be missing or out of date.
        if len(columns.get("adapted", ())) != len(self):
            is_its_label = self.is_labelled & (self.confidence == 1)
            columns["adapted"] = self.logits.argmax(1).where(is_its_label, self.answer)
            columns["adapted_confidence"] = self.confidence.clone()
        if len(columns.get("first_adapted", ())) != len(self):
            columns["first_adapted"] = self.adapted.clone()
        for name, dtype in _LATER_COLUMNS.items():
            if len(columns.get(name, ())) != len(self):
                columns[name] = torch.zeros_like(self.answer, dtype=dtype)
        self.unknown_count = int(self.is_unknown.sum()) if self else 0

    def _list_values(self, batch: Encoded, novelty: Tensor | None = None) -> dict[str, Tensor]:
        confidence, answer = batch.logits.softmax(1).max(1)
        values = {
            "logits": _level(batch.logits),
            "source_features": batch.source_features.half(),
            "generic_features": batch.generic_features,
            "arrival": self.clock + torch.arange(len(batch), device=answer.device),
            "last_posted": torch.zeros_like(answer),
            "novelty": self._measure_novelty(batch.generic_features)
            if novelty is None
            else novelty,
            "is_echo": torch.zeros_like(answer, dtype=torch.bool),
            "answer": answer,
            "confidence": confidence,
            "reliability": confidence,
            "adapted": answer,
            "adapted_confidence": confidence,
            "first_adapted": torch.full_like(answer, _UNANSWERED),
            "label": torch.full_like(answer, UNLABELLED),
        }
        values |= {n: torch.zeros_like(answer, dtype=kind) for n, kind in _LATER_COLUMNS.items()}
        if self.reference and self.probe:
            values["reference_distance"] = self.reference.measure_distance(batch.generic_features)
        if "learned_logits" in self.columns:
            values |= {learned: values[frozen] for frozen, learned in LEARNED.items()}
        if self.is_renormalised:
            values["renormalised_logits"] = torch.full_like(batch.logits, torch.nan)
        return values

    def _refresh(self, batch: Encoded) -> None:
        """For images that have come again, where the model now says something else."""
        rows = self.find_rows(batch.ids)
        is_carried = self.novelty[rows] == _CARRIED
        # A labelled image's answer is its label, which must not pass for a gain.
        is_open = ~(self.is_labelled | self.is_unknown)[rows]
        is_changed = is_open & (self.logits[rows].argmax(1) != batch.logits.argmax(1))
        if not (positions := (is_carried | is_changed).nonzero().flatten().tolist()):
            return
        rows, is_carried, is_open = rows[positions], is_carried[positions], is_open[positions]
        values = self._list_values(batch.select(positions))
        for name in ("logits", "source_features"):
            self.columns[name][rows] = values[name]
        self.first_adapted[rows[is_open]] = _UNANSWERED
        self.revision[rows] += 1
        # It is as new to this model as any other image.
        self.novelty[rows[is_carried]] = values["novelty"][is_carried]
        self.is_near_duplicate[rows[is_carried]] = False
        arrived = rows[is_carried & is_open]
        self.arrival[arrived] = values["arrival"][: len(arrived)]
        self.clock += len(arrived)

    def _replace_guesses(self, batch: Encoded) -> None:
        """For images that were skipped once, and have now been through the extractor."""
        rows = self.find_rows(batch.ids)
        if positions := (self.route[rows] == SKIPPED).nonzero().flatten().tolist():
            rows, values = rows[positions], self._list_values(batch.select(positions))
            for name in ("generic_features", "reference_distance"):
                self.columns[name][rows] = values[name]
            self.route[rows] = CHOSEN
            self.revision[rows] += 1
            self.label_revision += bool(self.is_labelled[rows].any())

    def _store(self, batch: Encoded, kept: list[int], routes: list[int]) -> None:
        features = batch.generic_features
        novelty = features.new_zeros(len(batch))
        if sampled := [at for at, route in enumerate(routes) if route == SAMPLED]:
            novelty[sampled] = self._measure_novelty(features[sampled])
        values = self._list_values(batch, novelty)
        values["route"] = values["route"].new_tensor(routes)
        values["is_echo"] = values["route"] != SAMPLED
        # First, so that running out of memory leaves the bank as it was.
        for name, value in values.items():
            self.columns[name] = self.grow(self.columns.get(name, value[:0]), len(batch))
        rows = self._claim_rows(list(batch.ids), kept)
        index = values["answer"].new_tensor(rows)
        values["revision"] = self.revision[index] + 1
        for name, value in values.items():
            self.columns[name][index] = value
        self.clock += len(batch)
        if sampled:
            self._mark_near_duplicates()
        seen = self.clock - self.own_since
        # Whenever the count of images has doubled, until they could fill the bank.
        has_doubled = seen.bit_length() > (seen - len(batch)).bit_length()
        if self.own_since and has_doubled and seen - len(batch) < self.capacity:
            self._estimate_carried_logits()

    def _estimate_carried_logits(self) -> None:
        """A label teaches where the model errs. Of the nearest new images, the one most like the
        label stands in, so that only an error that they all make is corrected.
        """
        rows = ((self.novelty == _CARRIED) & self.is_labelled).nonzero().flatten()
        fresh = self.newest(self.capacity)
        if not len(rows) or len(fresh) < _STAND_INS:
            return
        features = self.generic_features
        nearest = fresh[(features[rows] @ features[fresh].T).topk(_STAND_INS).indices]
        backing = self.logits.softmax(1)[nearest, self.label[rows, None]]
        self.logits[rows] = self.logits[nearest.gather(1, backing.argmax(1, keepdim=True))[:, 0]]
        self.revision[rows] += 1

    def grow(self, column: Tensor, coming: int = 0) -> Tensor:
        """Makes room for every row. Columns double, so that a quiet stream stays small."""
        needed = max(len(self), min(self.capacity, len(self) + coming))
        if len(column) >= needed:
            return column
        extra = max(needed, min(self.capacity, 2 * needed)) - len(column)
        return torch.cat([column, column.new_zeros(extra, *column.shape[1:])])

    def _measure_novelty(self, features: Tensor) -> Tensor:
        earlier = torch.ones(len(features), len(features), device=features.device).tril(-1).bool()
        nearest = (features @ features.T).where(earlier, -1).amax(1)
        if self.ids:
            # Near-duplicates are left out, or a slowly changing scene would be nothing else.
            stored = (features @ self.generic_features.T).masked_fill_(self.is_near_duplicate, -1)
            nearest = nearest.maximum(stored.amax(1))
        return 1 - nearest

    def _mark_near_duplicates(self) -> None:
        """Judged anew each time, since a stream's first frames do not tell how varied it is."""
        counted = (~self.is_near_duplicate).float()
        mean_distance = 1 - (counted @ self.generic_features / counted.sum()).square().sum()
        self.is_near_duplicate[:] = self.novelty < _DUPLICATE_DISTANCE * mean_distance
        self.is_near_duplicate.index_fill_(0, self.novelty.argmax()[None], False)
        self.is_near_duplicate.logical_or_(self.novelty == _CARRIED)
        # After a change, all the earlier images help to name the classes, even by guessed features.
        is_current = self.arrival >= self.changed_at - _IMAGES_TO_NOTICE
        self.is_near_duplicate[:] = self.is_near_duplicate.where(self.route == SAMPLED, is_current)

    def _claim_rows(self, ids: list[str], kept: list[int]) -> list[int]:
        free = list(range(len(self), min(self.capacity, len(self) + len(ids))))
        evicted = []
        if len(ids) > len(free):
            protected = self.is_labelled | self.is_unknown | self.is_awaited
            protected[kept] = True
            evicted = choose_evicted(self, len(ids) - len(free), protected).tolist()
        for row in evicted:
            del self._rows[self.ids[row]]
        self.ids += [""] * len(free)
        for id_, row in zip(ids, free + evicted, strict=True):
            self.ids[row], self._rows[id_] = id_, row
        return free + evicted


def _level(logits: Tensor) -> Tensor:
    return (logits - logits.amax(1, keepdim=True)).clamp_min(_LOWEST_LOGIT)
