"""Which images of a steady stream skip the extractor. docs/methods.md gives the reasons."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from acclimate.bank import CHOSEN, SAMPLED, SKIPPED, UNLABELLED, Bank, State
from acclimate.bank.retention import limit_recent
from acclimate.engines.encoder import Encoded
from acclimate.methods import Method
from acclimate.signals.drift import has_moved
from acclimate.signals.unfamiliarity import measure_unfamiliarity
from acclimate.streams.class_settings import ClassSettings
from acclimate.streams.student import Examples, Guess, Student, Tuning

PART = "student"
_FEWEST_EXAMPLES, _EXAMPLES, _MOST_LABELLED = 192, 512, 128
# In sampled images, while the student is in use and while it is not.
_REFIT_EVERY = {True: 32, False: 128}
# Of the sampled images between two refits, those that it is sure of and gets wrong.
_MOST_MISSES = 3
_IMAGES_A_LOOK, _COMPARED, _SAMPLES_COMPARED = 32, (32, 128), 16
# Long enough for the drift test to see a change in the generic features.
_PAUSE = 160


class Routes(NamedTuple):
    """The way of each image of a batch."""

    kinds: list[int]
    """SAMPLED, CHOSEN or SKIPPED."""
    guess: Guess

    @property
    def examined(self) -> list[int]:
        """The positions that need the extractor."""
        return [at for at, kind in enumerate(self.kinds) if kind != SKIPPED]

    def select(self, positions: list[int]) -> Routes:
        guess = Guess(*(each[positions] for each in self.guess))
        return Routes([self.kinds[at] for at in positions], guess)

    def fill(self, batch: Encoded) -> Encoded:
        """With the student's generic features for the images that are skipped."""
        features = self.guess.generic_features.clone()
        features[self.examined] = batch.generic_features[self.examined]
        return replace(batch, generic_features=features)


@dataclass(frozen=True)
class Router:
    """It never changes, so any thread may use it without the stream's lock."""

    student: Student
    known: ClassSettings
    sampled_share: float

    def route(self, batch: Encoded) -> Routes:
        guess = self.student.guess(
            batch.source_features, self.known.narrow(batch.logits).softmax(1)
        )
        # By a hash, so that the sample is random, and the same however the images are batched.
        draws = (zlib.crc32(id_.encode()) / 2**32 for id_ in batch.ids)
        kinds = [
            SAMPLED if draw < self.sampled_share else SKIPPED if is_sure else CHOSEN
            for draw, is_sure in zip(draws, guess.is_sure.tolist(), strict=True)
        ]
        return Routes(kinds, guess._replace(answers=self.known.widen(guess.answers)))


class Shortcut:
    def __init__(self, bank: Bank, tuning: Tuning) -> None:
        self.router: Router | None = None
        """None while every image needs the extractor."""
        self.is_behind = False
        """Whether a `refit` is due."""
        self.skipped = 0
        """Images, since the stream came into memory."""
        self._bank, self._tuning = bank, tuning
        self._student: Student | None = None
        self._basis: list[Any] = []
        """All that the student's targets depend on, apart from the images."""
        self._fitted_at = self._looked_at = self._resumes_at = 0
        """The bank's clock."""
        self._misses = 0

    def route(self, batch: Encoded) -> Routes | None:
        if not self.router:
            return None
        routes, bank = self.router.route(batch), self._bank
        # The student could contradict a label.
        for at, id_ in enumerate(batch.ids if bank.label_count + bank.unknown_count else ()):
            if id_ in bank and bank.read_labels()[bank.find_rows([id_])] != UNLABELLED:
                routes.kinds[at] = CHOSEN
        return routes

    def observe(self, routes: Routes, answers: Tensor) -> None:
        """Checks the student on a batch that is now in the bank. `answers` are as served."""
        guess = routes.guess
        is_missed = (guess.is_sure & (guess.answers.argmax(1) != answers.argmax(1))).tolist()
        self._misses += sum(is_missed[at] for at, k in enumerate(routes.kinds) if k == SAMPLED)
        self.skipped += routes.kinds.count(SKIPPED)
        if self._misses > _MOST_MISSES or self._has_changed():
            self._resumes_at = self._bank.clock + _PAUSE
            self.discard()

    def discard(self) -> None:
        self.router, self._student, self._basis, self.is_behind = None, None, [], False

    def review(self, method: Method | None, known: ClassSettings) -> None:
        """Renews `router` and `is_behind`. `method` is None if none may be imitated."""
        bank, tuning = self._bank, self._tuning
        age = bank.clock - max(bank.changed_at, bank.own_since)
        if not method or age < tuning.warm_up or bank.clock < self._resumes_at:
            self.discard()
        elif self._basis != self._describe_basis(method, known):
            self.discard()
            fresh = int(bank.is_fresh_since(bank.changed_at).sum())
            self.is_behind = fresh >= _FEWEST_EXAMPLES
        else:
            share = max(tuning.least_sampled, tuning.sampled / age)
            self.router = Router(self._student, known, share) if self._student else None
            fresh = int(bank.is_fresh_since(self._fitted_at).sum())
            self.is_behind = fresh >= _REFIT_EVERY[bool(self._student)]

    def refit(self, method: Method, known: ClassSettings) -> None:
        bank = self._bank
        rows = bank.newest(_EXAMPLES)
        # A label on a skipped image says where the student should not be sure.
        taught = (bank.is_labelled & (bank.route != SAMPLED)).nonzero().flatten()
        rows = torch.cat([rows, taught[bank.arrival[taught].argsort()[-_MOST_LABELLED:]]])
        rows = rows[bank.arrival[rows] >= bank.changed_at]
        answers = method.predict(rows)
        examples = Examples(
            bank.source_features[rows].float(),
            known.narrow(bank.logits[rows]).softmax(1),
            answers,
            measure_unfamiliarity(bank, rows, known.widen(answers).argmax(1)),
            bank.generic_features[rows],
        )
        student, tuning = Student.fit(examples, self._tuning), self._tuning
        evidence = int(bank.is_fresh_since(bank.changed_at).sum())
        # A small bank matures when its newest half is full.
        ages = tuning.warm_up, max(tuning.warm_up, min(tuning.mature, limit_recent(bank.capacity)))
        is_useful = student.thresholds.sure_share >= np.interp(evidence, ages, tuning.least_skipped)
        self._student = student if is_useful else None
        self._basis, self._fitted_at = self._describe_basis(method, known), bank.clock
        self._misses = 0

    def count_bytes(self) -> int:
        return sum(each.nbytes for each in self._student.save()[1].values()) if self._student else 0

    def state_dict(self) -> tuple[list[int], dict[str, State]]:
        """Counts for the stream's head, and a part that changes only with a refit."""
        notes, tensors = self._student.save() if self._student else ({}, {})
        notes |= {"basis": self._basis, "fitted_at": self._fitted_at}
        counts = [self._looked_at, self._resumes_at, self._misses]
        return counts, {PART: (notes, tensors)} if self._basis else {}

    def load_state_dict(self, counts: list[int] | None, parts: Mapping[str, State]) -> None:
        self._looked_at, self._resumes_at, self._misses = counts or (0, 0, 0)
        self.discard()
        if state := parts.get(PART):
            self._basis, self._fitted_at = state[0]["basis"], state[0]["fitted_at"]
            self._student = Student.load(state, self._tuning) if state[1] else None

    def _has_changed(self) -> bool:
        """By the source's features of all the latest images, and the generic ones of the sample."""
        bank, student = self._bank, self._student
        if not student or bank.clock < self._looked_at + _IMAGES_A_LOOK:
            return False
        self._looked_at, count = bank.clock, len(student.inputs)
        own = bank.source_features[bank.arrival.argsort()[-max(_COMPARED) :]].float()
        generic = bank.generic_features[bank.newest(_SAMPLES_COMPARED)]
        return has_moved(student.offset[-generic.shape[1] :], count, generic) or any(
            has_moved(student.centre, count, own[-size:]) for size in _COMPARED
        )

    def _describe_basis(self, method: Method, known: ClassSettings) -> list[Any]:
        bank = self._bank
        reference = bank.probe.checksum if bank.probe else 0.0
        names = [type(method).__name__, *method.list_predictors()]
        return [names, list(known.classes), bank.label_revision, bank.changed_at, reference]
