"""The one owner of a stream's stored state."""

import enum
import threading
import time
from dataclasses import replace

from acclimate import StateError
from acclimate.streams import Journal
from acclimate.types import StreamKey
from acclimate_service.storage import LeaseLostError, OutOfStepError, Store, Write
from acclimate_service.storage.summaries import write_summary

# After this many steps, a learner's weights are written whatever the load.
MOST_UNSAVED_STEPS = 8


class DamagedError(StateError):
    """The stream is stored, but cannot be used."""


class Status(enum.Enum):
    CURRENT = enum.auto()
    """The lease is ours, and changes are added to the stored copy."""
    STALE = enum.auto()
    """The lease is ours, and the next write replaces whatever is stored."""
    DETACHED = enum.auto()
    """The store or the lease cannot be had. It lives in memory until `reconnect` succeeds."""
    DAMAGED = enum.auto()
    """It lives in memory, and nothing but a deletion may write over the stored copy."""
    CLOSED = enum.auto()
    """It has left memory."""


class StoredStream:
    """Changes are first staged, under the stream's lock, and then flushed, without it."""

    def __init__(
        self, key: StreamKey, journal: Journal, version: int | None, store: Store, holder: str
    ) -> None:
        """`version` is that of the stored copy which the journal knows, if there is one."""
        self.key, self.stream, self.version = key, journal.stream, version
        self.status = Status.STALE if version is None else Status.CURRENT
        self.problem: StateError | None = None
        """Why it may not be written."""
        self.used_at = self.staged_at = self.flushed_at = self.bulk_at = time.monotonic()
        self._journal, self._store, self._holder = journal, store, holder
        self._is_dirty = self._wants_bulk = self._is_flushing = False
        self._staged: Write | None = None
        self._writing, self._staging = threading.RLock(), threading.Lock()

    @property
    def is_saved(self) -> bool:
        is_behind = self._is_dirty or self._wants_bulk or self._staged or self._is_flushing
        return self.status is Status.CURRENT and not is_behind

    @property
    def is_gathering(self) -> bool:
        return bool(self.stream.learning and self.stream.learning.gathered)

    def mark_dirty(self) -> None:
        self._is_dirty = True

    def ask_for_bulk(self) -> None:
        """The next write takes fits and weights too."""
        self._wants_bulk, self.bulk_at = True, time.monotonic()

    def stage(self, *, final: bool = False) -> None:
        with self._staging:
            if self.problem:
                return
            if is_whole := self.status is Status.STALE:
                self._journal = Journal(self.stream)
            is_needed, self._is_dirty = self._is_dirty or is_whole, False
            bulk, self._wants_bulk = self._wants_bulk, False
            bulk |= self._journal.unsaved_steps >= MOST_UNSAVED_STEPS
            changes = self._journal.collect(bulk=bulk, final=final or is_whole)
            if is_needed or changes.keys() != {"head"}:
                # Its `base` only says whether there is one: the version is known at the flush.
                earlier = self._staged or Write({}, None, None if is_whole else 0)
                summary = write_summary(self.stream.describe())
                self._staged = Write({**earlier.parts, **changes}, summary, earlier.base)
            self.status, self.staged_at = Status.CURRENT, time.monotonic()

    def flush(self) -> None:
        """What the store does not take is collected again later, so it holds no memory."""
        with self._writing:
            with self._staging:
                write, self._staged, self._is_flushing = self._staged, None, bool(self._staged)
            self.flushed_at = time.monotonic()
            if not write:
                return
            try:
                based = write if write.base is None else replace(write, base=self.version)
                self.version = self._store.write(self.key, self._holder, based)
            except StateError as error:
                self._take_back(write, error)
                raise
            finally:
                self._is_flushing = False

    def save(self, *, final: bool = False) -> None:
        """Under the stream's lock: returns once the store has everything."""
        # Held throughout, or a flush that fails meanwhile would take the staged changes with it.
        with self._writing:
            if self.problem:
                raise StateError(str(self.problem))
            # With labels at stake, the write also checks that the store still has the stream.
            self._is_dirty |= not final or self.stream.labelling.count > 0
            self.stage(final=final)
            try:
                self.flush()
            except OutOfStepError:
                self.stage()
                self.flush()

    def reconnect(self) -> bool:
        """Under the stream's lock, once DETACHED. False if the store has a newer copy."""
        self.flushed_at = time.monotonic()
        self._store.acquire(self.key, self._holder)
        version, parts = self._store.read(self.key)
        # Versions only rise, so a lower one is from a store that has lost writes.
        if bool(parts) if self.version is None else version > self.version:
            return False
        if self.version is None:
            self.stream.configure({"shadow": "default"})
        self._enter(Status.STALE)
        return True

    def delete(self) -> None:
        with self._writing:
            # If it fails after all, the next write finds out whether it took effect.
            self.mark_dirty()
            self._store.delete(self.key, self._holder)
            self.close()

    def detach(self, problem: StateError) -> None:
        self._enter(
            Status.DAMAGED if isinstance(problem, DamagedError) else Status.DETACHED, problem
        )

    def close(self) -> None:
        self._enter(Status.CLOSED, StateError("The stream has left memory."))

    def _enter(self, status: Status, problem: StateError | None = None) -> None:
        with self._staging:
            if self.status is not Status.CLOSED:
                self.status, self.problem, self._staged = status, problem, None

    def _take_back(self, write: Write, error: StateError) -> None:
        if isinstance(error, LeaseLostError):
            self.detach(error)
        elif isinstance(error, OutOfStepError) or write.base is None:
            self._enter(Status.STALE)
        else:
            with self._staging:
                later, self._staged = self._staged, None
                self._journal.mark_unsaved([*write.parts, *(later.parts if later else ())])
                self._is_dirty, self.bulk_at = True, 0.0
