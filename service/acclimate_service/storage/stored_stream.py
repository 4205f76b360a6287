"""Ties one stream in memory to its copy in the store."""

import threading
import time
from typing import NamedTuple

from acclimate.errors import StateError
from acclimate.options import StreamKey
from acclimate.streams.journal import Changes, Journal
from acclimate_service.storage import LeaseLostError, OutOfStepError, Store, Write
from acclimate_service.storage.summaries import write_summary

# After this many steps, a learner's weights are written whatever the load.
MOST_UNSAVED_STEPS = 8


class _Staged(NamedTuple):
    changes: Changes
    summary: str
    is_whole: bool


class Link:
    """Changes are first staged, under the stream's lock, and then written, without it."""

    def __init__(self, key: StreamKey, journal: Journal, version: int | None) -> None:
        """`version` is that of the stored copy which the journal knows, if there is one."""
        self.key = key
        self.journal = journal
        self.version = version
        self.blocked: StateError | None = None
        """Why the stream may not be written. It then lives in memory alone. The keeper tries again
        where another server has the lease or the store is down, but not if it is unreadable.
        """
        self.is_dirty = False
        self.used_at = self.staged_at = self.bulk_checked_at = time.monotonic()
        self._needs_whole = version is None
        self._staged: _Staged | None = None
        self._staging = threading.Lock()
        self.writing = threading.RLock()

    @property
    def is_saved(self) -> bool:
        return not (self.is_dirty or self._staged)

    @property
    def is_gathering(self) -> bool:
        learning = self.journal.stream.learning
        return bool(learning and learning.gathered)

    def start_over(self) -> None:
        """The next write replaces the stored copy, about which nothing is known any more."""
        with self._staging:
            self._staged, self._needs_whole, self.is_dirty = None, True, True

    def stage(self, *, bulk: bool = False) -> None:
        with self._staging:
            if self.blocked:
                return
            stream, is_whole = self.journal.stream, self._needs_whole
            if is_whole:
                self.journal = Journal(stream)
            bulk = bulk or is_whole or self.journal.unsaved_steps >= MOST_UNSAVED_STEPS
            if not (self.is_dirty or is_whole or (bulk and self.journal.has_unsaved_bulk)):
                return
            earlier, _, was_whole = self._staged or ({}, "", False)
            changes = earlier | self.journal.collect(bulk=bulk)
            self._staged = _Staged(changes, write_summary(stream.describe()), is_whole or was_whole)
            self._needs_whole = self.is_dirty = False
        self.staged_at = time.monotonic()

    def write(self, store: Store, holder: str) -> None:
        """What is staged stays so until the store has it."""
        with self.writing:
            with self._staging:
                staged, journal = self._staged, self.journal
            if not staged:
                return
            changes, summary, is_whole = staged
            try:
                write = Write(changes, summary, None if is_whole else self.version)
                self.version = store.write(self.key, holder, write)
            except OutOfStepError:
                self.start_over()
                raise
            except LeaseLostError as error:
                self.block(error)
                raise
            with self._staging:
                if self._staged is staged:
                    self._staged = None
                elif self._staged and self.journal is journal:
                    # More was staged meanwhile, on top of what has just been written.
                    later = self._staged.changes.items()
                    rest = {p: new for p, new in later if p not in changes or changes[p] is not new}
                    self._staged = _Staged(rest, self._staged.summary, is_whole=False)

    def save(self, store: Store, holder: str, *, bulk: bool) -> None:
        """Under the stream's lock: returns once the store has everything."""
        # Held throughout, or a write that fails meanwhile would take the staged changes with it.
        with self.writing:
            if self.blocked:
                raise StateError(str(self.blocked))
            self.stage(bulk=bulk)
            try:
                self.write(store, holder)
            except OutOfStepError:
                self.stage()
                self.write(store, holder)

    def block(self, reason: StateError) -> None:
        with self._staging:
            self.blocked = reason
            self._staged, self.is_dirty = None, False
