"""A registry whose streams outlive the process, and leave memory while they are idle."""

import contextlib
import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from acclimate.classifiers.labels import Labels
from acclimate.errors import LabelError, StateError
from acclimate.options import StreamKey, check_stream_name
from acclimate.streams.journal import Journal
from acclimate.streams.pool import Registry
from acclimate.streams.stream import Stream
from acclimate.types import StreamInfo
from acclimate_service.storage import (
    LeaseHeldError,
    LeaseLostError,
    Store,
    Write,
)
from acclimate_service.storage.stored_stream import Link
from acclimate_service.storage.summaries import read_class_names, read_summary

logger = logging.getLogger(__name__)

STAGE_SECONDS = 1.0
_HAND_OVER_SECONDS = 30

Restore = Callable[[str, Mapping[str, bytes], Mapping[int, str]], Journal]


class UnreadableError(StateError):
    """The stream is stored, but damaged. Nothing but a deletion may write over it."""


class DurableRegistry(Registry):
    def __init__(
        self, memory: Registry, store: Store, restore: Restore, class_lists: Sequence[Sequence[str]]
    ) -> None:
        """`class_lists` are the names that a stream may have been stored under, likeliest first."""
        super().__init__(memory.create, memory.max_streams, memory.memory_mb)
        self.store = store
        self.holder = secrets.token_hex(8)
        self.links: dict[StreamKey, Link] = {}
        self.outage: StateError | None = None
        """Set while the store does not answer, so that requests do not wait for it."""
        self.write_failure: StateError | None = None
        """Set while it answers but cannot be written, as when its disk is full."""
        self.ask_holder: Callable[[StreamKey], object] | None = None
        """Where requests are routed by stream: asks the other servers to `hand_over`."""
        self._restore = restore
        self._class_lists = list(map(Labels, class_lists))
        self._switching = threading.Lock()

    @contextlib.contextmanager
    def use(self, key: StreamKey, *, create: bool = False) -> Iterator[Stream]:
        if self.bytes_held > self.memory_mb << 20:
            self.evict_down_to(self.memory_mb << 20)
        with super().use(key, create=create) as stream:
            link = self.links[key]
            try:
                yield stream
            finally:
                link.used_at, link.is_dirty = time.monotonic(), True
                # The keeper may never find a busy stream's lock free.
                if stream.learning or link.used_at - link.staged_at > STAGE_SECONDS:
                    link.stage()
                if self.bytes_held > self.memory_mb << 20 and link.blocked:
                    self._drop(key)

    def forget(self, key: StreamKey) -> None:
        with self.lock_of(key):
            if not self._exists(key):
                raise self._unknown(key)
            self._acquire(key)
            link = self.links.get(key)
            with link.writing if link else contextlib.nullcontext():
                try:
                    self.store.write(key, self.holder, Write({}, None))
                except StateError:
                    if link:
                        link.start_over()
                    raise
                self._drop(key)
            with contextlib.suppress(StateError):
                self.store.release(key, self.holder)

    @contextlib.contextmanager
    def read(self, key: StreamKey) -> Iterator[Stream]:
        with super().use(key) as stream:
            self.links[key].used_at = time.monotonic()
            yield stream

    def describe(self, key: StreamKey) -> StreamInfo:
        if key not in self.streams and (summary := self._summarise(key)):
            return read_summary(summary)
        return super().describe(key)

    def list_names(self, owner: str) -> set[str]:
        return super().list_names(owner).union(self.store.list_names(owner))

    def describe_some(self, owner: str, names: Sequence[str]) -> dict[str, StreamInfo]:
        found = super().describe_some(owner, names)
        stored = self.store.read_summaries(owner, [name for name in names if name not in found])
        return found | {name: read_summary(each) for name, each in stored.items()}

    def set_shadow(self, owner: str, shadow: bool | None) -> None:
        self._check_reachable()
        with self._switching:
            self.store.write_shadow(owner, shadow)
            super().set_shadow(owner, shadow)

    def read_shadows(self, *, restore_lost: bool = False) -> None:
        """Takes over what other servers have switched."""
        with self._switching:
            stored = self.store.read_shadows()
            for owner in self.shadows.keys() - stored.keys() if restore_lost else ():
                self.store.write_shadow(owner, stored.setdefault(owner, self.shadows[owner]))
            self.shadows = stored

    def hand_over(self, key: StreamKey) -> None:
        """Stores the stream and lets go of it, for another server that has asked."""
        lock = self.lock_of(key)
        # With no link, whoever has the lock is itself waiting for the lease.
        if not lock.acquire(blocking=key in self.links):
            return
        try:
            if link := self.links.get(key):
                self._evict(link)
            else:
                self.store.release(key, self.holder)
        finally:
            lock.release()

    def reconnect(self, link: Link) -> None:
        """Under the stream's lock: tries again to make a blocked stream the stored one."""
        self.store.acquire(link.key, self.holder)
        version, parts = self.store.read(link.key)
        # Versions only rise, so a lower one is from a store that has lost writes.
        is_ours = not parts if link.version is None else version <= link.version
        if is_ours:
            if link.version is None:
                link.journal.stream.shadow = None
            link.blocked = None
            link.start_over()
        else:
            # The stored one wins, and the next request loads it.
            self._drop(link.key)
            self.store.release(link.key, self.holder)

    def evict_down_to(self, size: int, idle_seconds: float = float("inf")) -> None:
        """Stores and drops the least recently used streams, and those that are idle for longer.

        A stream that is gathering images for a step would lose them, so it goes last, if at all.
        """
        for link in sorted(self.links.values(), key=lambda each: (each.is_gathering, each.used_at)):
            is_idle = time.monotonic() - link.used_at > idle_seconds and not link.is_gathering
            if self.bytes_held <= size and not is_idle:
                return
            if not link.blocked and (self.outage or self.write_failure):
                continue
            with self.try_lock(link) as locked:
                if locked:
                    self._evict(link)

    @contextlib.contextmanager
    def try_lock(self, link: Link) -> Iterator[bool]:
        """False if the stream is in use, or has left memory."""
        lock = self.lock_of(link.key)
        locked = lock.acquire(blocking=False)
        try:
            yield locked and self.links.get(link.key) is link
        finally:
            if locked:
                lock.release()

    def _evict(self, link: Link) -> None:
        try:
            if not link.blocked:
                link.save(self.store, self.holder, bulk=True)
                self.store.release(link.key, self.holder)
        except LeaseLostError:
            pass
        except StateError as error:
            self.write_failure = error
            return
        self._drop(link.key)

    def _exists(self, key: StreamKey) -> bool:
        return key in self.streams or self._summarise(key) is not None

    def _open(self, key: StreamKey, create: bool) -> Stream:
        link = self.links.get(key)
        if self.ask_holder and link and isinstance(link.blocked, LeaseHeldError | LeaseLostError):
            # The stream is routed here again, and this copy is out of date.
            self._drop(key)
        if key not in self.streams:
            if not (create or self._exists(key)):
                raise self._unknown(key)
            link = self._load(key)
            self.links[key], self.streams[key] = link, link.journal.stream
        return self.streams[key]

    def _load(self, key: StreamKey) -> Link:
        """If the store or the lease cannot be had, the stream answers all the same, blocked."""
        check_stream_name(key.name)
        journal, version, blocked, is_known = None, None, None, False
        try:
            if (summary := self._summarise(key)) is None:
                self._check_count(self._count_streams())
            try:
                self._acquire(key)
            except StateError as error:
                blocked = error
            stored_version, parts = self.store.read(key)
            if parts:
                journal, version = self._restore_or_explain(key, parts, summary), stored_version
            is_known = True
        except StateError as error:
            blocked = error
        link = Link(key, journal or Journal(self.create(key.name)), version)
        link.blocked = blocked
        if not is_known:
            # The stored stream may be in shadow mode, and must not go live by a fault.
            link.journal.stream.shadow = True
        if blocked and not self.outage:
            logger.error(
                "%s Its images are answered, not stored.", blocked, extra={"stream": key.name}
            )
        return link

    def _restore_or_explain(
        self, key: StreamKey, parts: Mapping[str, bytes], summary: str | None
    ) -> Journal:
        try:
            return self._restore(key.name, parts, self._recall_names(summary))
        except StateError as error:
            raise UnreadableError(f"{error} Delete it to start afresh.") from error
        except LabelError as error:
            raise UnreadableError(
                f"The stored stream {key.name!r} cannot be used: {error}. Start with your "
                "earlier --labels, or delete the stream."
            ) from error

    def _recall_names(self, summary: str | None) -> dict[int, str]:
        """Older streams store no names with their labels, but a summary shows some."""
        shown = read_class_names(summary)
        fitting = (each.names for each in self._class_lists if not each.has_moved(shown))
        return dict(enumerate(next(fitting, ()))) | shown

    def _acquire(self, key: StreamKey) -> None:
        """Waits out the lease of a server that has died, and asks a live one for it if it can."""
        left, deadline = float("inf"), time.monotonic() + _HAND_OVER_SECONDS
        while True:
            try:
                return self.store.acquire(key, self.holder)
            except LeaseHeldError as error:
                if self.ask_holder and time.monotonic() < deadline:
                    self.ask_holder(key)
                elif error.seconds_left >= left:
                    raise
                left = error.seconds_left
            time.sleep(0.1)

    def _commit(self, key: StreamKey, stream: Stream) -> None:
        # It need only fit alone: other streams can leave memory.
        self.check_memory(stream.count_bytes())
        self._check_reachable()
        link = self.links[key]
        link.is_dirty = True
        try:
            link.save(self.store, self.holder, bulk=False)
        except StateError:
            # What was staged holds the change that is about to be undone.
            link.start_over()
            raise

    def _drop(self, key: StreamKey) -> None:
        if link := self.links.pop(key, None):
            link.block(StateError("The stream has left memory."))
        super()._drop(key)

    def _summarise(self, key: StreamKey) -> str | None:
        self._check_reachable()
        return self.store.summarise(key)

    def _count_streams(self) -> int:
        """Those that are not yet written are counted only where they could reach the limit."""
        stored = self.store.count()
        if stored + len(self.links) < self.max_streams:
            return stored
        return stored + sum(link.version is None for link in list(self.links.values()))

    def _check_reachable(self) -> None:
        if self.outage:
            raise StateError(str(self.outage))
