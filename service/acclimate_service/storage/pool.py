"""A pool whose streams outlive the process, and leave memory while they are idle."""

import contextlib
import json
import logging
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial

from acclimate import LabelError, Labels, StateError, TooManyStreamsError, UnknownStreamError
from acclimate.options import check_stream_name
from acclimate.streams import Journal, Stream, StreamFactory, StreamPool
from acclimate.types import StreamInfo, StreamKey
from acclimate_service.settings import Settings
from acclimate_service.storage import LeaseHeldError, LeaseLostError, Store
from acclimate_service.storage.health import Health, StoreHealth
from acclimate_service.storage.stored_stream import DamagedError, StoredStream
from acclimate_service.storage.summaries import Summary, read_summary

logger = logging.getLogger(__name__)
STAGE_SECONDS = 1.0
_HAND_OVER_SECONDS = 30


class DurablePool(StreamPool):
    def __init__(
        self,
        factory: StreamFactory,
        owners: Collection[str],
        settings: Settings,
        store: Store,
        health: StoreHealth,
    ) -> None:
        super().__init__(factory, owners)
        self.settings, self.store, self.health = settings, store, health
        self.holder = secrets.token_hex(8)
        self.stored: dict[StreamKey, StoredStream] = {}
        self.unreleased: set[StreamKey] = set()
        """Streams that left memory while their leases could not be given back."""
        self.stored_count = self.stored_bytes = 0
        self.ask_holder: Callable[[StreamKey], object] | None = None
        """Where requests are routed by stream: asks the other servers to `hand_over`."""
        self._class_lists = [Labels(factory.config.class_names)]
        """The names that a stream may have been stored under, likeliest first."""
        self._switching = threading.Lock()

    @contextlib.contextmanager
    def use(self, key: StreamKey, *, create: bool = False) -> Iterator[Stream]:
        with self.read(key, create=create) as stream:
            stored = self.stored[key]
            try:
                yield stream
            finally:
                stored.mark_dirty()
                # The background writer may never find a busy stream's lock free.
                is_due = stream.learning or time.monotonic() - stored.staged_at > STAGE_SECONDS
                if is_due and not self.health.is_failing:
                    stored.stage()

    @contextlib.contextmanager
    def read(self, key: StreamKey, *, create: bool = False) -> Iterator[Stream]:
        try:
            with super().use(key, create=create) as stream:
                stored = self.stored[key]
                yield stream
                stored.used_at = time.monotonic()
        finally:
            if self.bytes_held > self.memory.limit:
                self.evict_down_to(self.memory.limit)

    @contextlib.contextmanager
    def change(self, key: StreamKey, *, create: bool = False) -> Iterator[Stream]:
        with super().change(key, create=create) as stream:
            # First, or an empty stand-in would blame the caller's ids.
            if problem := self.stored[key].problem:
                raise StateError(str(problem))
            yield stream

    @contextlib.contextmanager
    def inspect(self, key: StreamKey) -> Iterator[Stream]:
        with self.read(key) as stream:
            if (stored := self.stored[key]).problem and stored.version is None:
                raise StateError(str(stored.problem))
            yield stream

    def scrub(self) -> None:
        self.store.scrub()

    def preload(self, key: StreamKey) -> None:
        with contextlib.suppress(UnknownStreamError, StateError), self.read(key):
            pass

    def forget(self, key: StreamKey) -> None:
        with self.lock_of(key):
            if not self._exists(key):
                raise self._unknown(key)
            stored = self.stored.get(key)
            delete = stored.delete if stored else partial(self.store.delete, key, self.holder)
            self._wait_for_lease(key, delete)
            self._drop(key)

    def describe(self, key: StreamKey) -> StreamInfo:
        if key in self.streams:
            return super().describe(key)
        if (summary := read_summary(self._summarise(key))) and summary.written:
            return summary.to_info(key.name)
        # Loading it makes a damaged or outdated summary anew.
        with self.use(key) as stream:
            return stream.describe()

    def list_names(self, owner: str) -> set[str]:
        return super().list_names(owner).union(self.store.list_names(owner))

    def describe_some(self, owner: str, names: Sequence[str]) -> dict[str, StreamInfo]:
        found = super().describe_some(owner, names)
        texts = self.store.read_summaries(owner, [name for name in names if name not in found])
        for name, text in texts.items():
            summary = read_summary(text)
            found[name] = (
                summary.to_info(name) if summary else self.describe(StreamKey(owner, name))
            )
        return found

    def describe_store(self) -> str:
        limits, days = self.settings, self.settings.expire_days
        size = f" or {limits.max_store_mb:,} MiB" if limits.max_store_mb else ""
        expiry = f"unused ones expire after {days:g} days" if days else "none expire"
        fault = f". {self.health.fault}".removesuffix(".") if self.health.fault else ""
        return (
            f"{self.store}: now {self.stored_count:,} in {self.stored_bytes >> 20:,} MiB, "
            f"at most {limits.max_streams:,}{size}; {expiry}{fault}"
        )

    def set_shadow(self, owner: str, shadow: bool | None) -> None:
        self.health.require_reachable()
        with self._switching:
            self.store.write_shadow(owner, shadow)
            super().set_shadow(owner, shadow)

    def synchronise(self, has_lost_writes: bool) -> None:
        """Takes over what other servers have changed, and puts back what the store has lost."""
        if has_lost_writes:
            # A full store must still open, so that streams can be deleted.
            with contextlib.suppress(StateError, ValueError):
                names = list(self.factory.config.class_names)
                first = json.loads(self.store.claim_class_names(json.dumps(names)))
                self._class_lists = [Labels(first), Labels(names)]
            # The next write of each stream will tell.
            for stored in list(self.stored.values()):
                stored.mark_dirty()
        with self._switching:
            shadows = self.store.read_shadows()
            for owner in self.shadows.keys() - shadows.keys() if has_lost_writes else ():
                self.store.write_shadow(owner, shadows.setdefault(owner, self.shadows[owner]))
            self.shadows = shadows
        self.stored_count, self.stored_bytes = self.store.count(), self.store.measure_bytes()

    def count_unsaved(self) -> int:
        return sum(not stored.is_saved for stored in list(self.stored.values()))

    def hand_over(self, key: StreamKey) -> None:
        """Stores the stream and lets go of it, for another server that has asked."""
        # If it is not in memory, whoever has the lock is itself waiting for the lease.
        with self.try_lock(key, wait=key in self.stored) as locked:
            if locked and (stored := self.stored.get(key)):
                self._evict(stored)
            elif locked:
                self.store.release(key, self.holder)
                self.unreleased.discard(key)

    def reconnect(self, stored: StoredStream) -> None:
        """Under the stream's lock. If the stored copy is newer, the next request loads that."""
        try:
            if stored.version is None and self.store.summarise(stored.key) is None:
                self._check_room(stored.key.owner)
            if not stored.reconnect():
                self._drop(stored.key)
                self.store.release(stored.key, self.holder)
        except TooManyStreamsError:
            self._drop(stored.key)
        except LeaseHeldError:
            pass

    def evict_down_to(self, size: int, idle_seconds: float = float("inf")) -> None:
        """Stores and drops the least recently used streams, and those that are idle for longer.

        A stream that is gathering images for a step would lose them, so it goes last, if at all.
        While the store fails, the streams that it has never had go first.
        """
        is_failing = self.health.is_failing
        for stored in sorted(
            self.stored.values(),
            key=lambda s: (is_failing and s.version is not None, s.is_gathering, s.used_at),
        ):
            is_idle = time.monotonic() - stored.used_at > idle_seconds and not stored.is_gathering
            if self.bytes_held <= size and not is_idle:
                return
            with self.try_lock(stored.key) as locked:
                if locked and self.stored.get(stored.key) is stored:
                    self._evict(stored)

    @contextlib.contextmanager
    def try_lock(self, key: StreamKey, *, wait: bool = False) -> Iterator[bool]:
        locked = (lock := self.lock_of(key)).acquire(wait)
        try:
            yield locked
        finally:
            if locked:
                lock.release()

    def _evict(self, stored: StoredStream) -> None:
        try:
            if not stored.problem:
                self.health.require_reachable()
                stored.save(final=True)
                self.store.release(stored.key, self.holder)
            elif isinstance(stored.problem, DamagedError):
                self.unreleased.add(stored.key)
        except LeaseLostError:
            pass
        except StateError as error:
            self.health.note(Health.UNWRITABLE, error)
            if self.bytes_held <= self.memory.limit:
                return
            # As after a crash: labels and settings were stored before they were acknowledged.
            message = "Memory is full and the store fails, so the latest images are dropped."
            logger.error(message, extra={"stream": stored.key.name})
            self.unreleased.add(stored.key)
        self._drop(stored.key)

    def _exists(self, key: StreamKey) -> bool:
        return key in self.streams or self._summarise(key) is not None

    def _open(self, key: StreamKey, create: bool) -> Stream:
        problem = stored.problem if (stored := self.stored.get(key)) else None
        if self.ask_holder and isinstance(problem, LeaseHeldError | LeaseLostError):
            # The stream is routed here again, and this copy is out of date.
            self._drop(key)
        if key not in self.streams:
            if not (create or self._exists(key)):
                raise self._unknown(key)
            self.stored[key] = self._load(key)
            self.streams[key] = self.stored[key].stream
        return self.streams[key]

    def _load(self, key: StreamKey) -> StoredStream:
        """If the store or the lease cannot be had, the stream answers all the same."""
        check_stream_name(key.name)
        journal, version, problem, is_known = None, None, None, False
        try:
            if (summary := self._summarise(key)) is None:
                self._check_room(key.owner)
            try:
                self._wait_for_lease(key, partial(self.store.acquire, key, self.holder))
            except StateError as error:
                problem = error
            stored_version, parts = self.store.read(key)
            if parts or (summary is not None and self._exists(key)):
                journal, version = self._restore(key, parts, read_summary(summary)), stored_version
            is_known = True
        except StateError as error:
            problem = error
        journal = journal or Journal(self.factory.create(key.name))
        stored = StoredStream(key, journal, version, self.store, self.holder)
        if not is_known:
            # The stored stream may be in shadow mode, and must not go live by a fault.
            stored.stream.configure({"shadow": True})
        if problem:
            stored.detach(problem)
            if self.health.status is not Health.DOWN:
                fields = {"stream": key.name}
                logger.error("%s Its images are answered, not stored.", problem, extra=fields)
        return stored

    def _restore(
        self, key: StreamKey, parts: Mapping[str, bytes], summary: Summary | None
    ) -> Journal:
        # Older streams store no names with their labels, but a summary shows some.
        shown = summary.class_names if summary else {}
        fitting = (each.names for each in self._class_lists if not each.has_moved(shown))
        try:
            if not parts:
                raise StateError(f"The store has lost the content of the stream {key.name!r}.")
            return self.factory.restore(key.name, parts, dict(enumerate(next(fitting, ()))) | shown)
        except StateError as error:
            raise DamagedError(f"{error} Delete it to start afresh.") from error
        except LabelError as error:
            raise DamagedError(
                f"The stored stream {key.name!r} cannot be used: {error}. Start with your "
                "earlier --labels, or delete the stream."
            ) from error

    def _wait_for_lease(self, key: StreamKey, attempt: Callable[[], None]) -> None:
        """Waits out the lease of a server that has died, and asks a live one for it if it can."""
        left, deadline = float("inf"), time.monotonic() + _HAND_OVER_SECONDS
        while True:
            try:
                return attempt()
            except LeaseHeldError as error:
                if self.ask_holder and time.monotonic() < deadline:
                    self.ask_holder(key)
                elif error.seconds_left >= left:
                    raise
                left = error.seconds_left
            time.sleep(0.1)

    def _check_memory(self, key: StreamKey, stream: Stream) -> None:
        # Other streams can leave memory.
        self._check_fits_alone(stream)

    def _commit(self, key: StreamKey) -> None:
        self.health.require_reachable()
        self.stored[key].save()

    def _drop(self, key: StreamKey) -> None:
        if stored := self.stored.pop(key, None):
            stored.close()
        super()._drop(key)

    def _summarise(self, key: StreamKey) -> str | None:
        self.health.require_reachable()
        return self.store.summarise(key)

    def _check_room(self, owner: str) -> None:
        """For a new stream."""
        if (most := self.settings.max_store_mb) and self.stored_bytes > most << 20:
            raise TooManyStreamsError(
                f"The store is over {most} MiB: forget a stream, or raise max_store_mb."
            )
        # Up to half of the limit, no share can be in the way.
        if 2 * (self.store.count() + len(self.stored) + len(self.owners)) > self.count.limit:
            counts = Counter({each: self.store.count_owned(each) for each in self.owners})
            in_memory = list(self.stored.values())
            counts.update(s.key.owner for s in in_memory if s.version is None and not s.problem)
            self._check_count(owner, counts)
