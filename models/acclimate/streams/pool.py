"""Holds the streams: one user of each at a time, and a bound on their number and memory."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from weakref import WeakValueDictionary

from acclimate import options
from acclimate.errors import TooManyStreamsError, UnknownStreamError
from acclimate.options import StreamKey
from acclimate.streams.stream import Stream
from acclimate.types import StreamInfo


class Registry:
    """In memory alone. The service's subclass keeps streams in a store as well."""

    def __init__(self, create: Callable[[str], Stream], max_streams: int, memory_mb: int) -> None:
        self.create = create
        self.max_streams = max_streams
        self.memory_mb = memory_mb
        self.streams: dict[StreamKey, Stream] = {}
        self.shadows: dict[str, bool] = {}
        """By owner: shadow mode, where it was switched after the start."""
        self.bytes_held = 0
        self._sizes: dict[StreamKey, int] = {}
        self._locks = WeakValueDictionary[StreamKey, threading.RLock]()
        self._books = threading.Lock()

    @contextlib.contextmanager
    def use(self, key: StreamKey, *, create: bool = False) -> Iterator[Stream]:
        with self.lock_of(key):
            stream = self._open(key, create)
            try:
                yield stream
            finally:
                self._count(key)

    @contextlib.contextmanager
    def change(self, key: StreamKey, *, create: bool = False) -> Iterator[Stream]:
        """For labels and settings: if the change cannot be made or kept, it is undone."""
        with self.lock_of(key):
            was_there = self._exists(key)
            with self.use(key, create=create) as stream:
                undo = stream.remember()
                try:
                    yield stream
                    self._commit(key, stream)
                except BaseException:
                    undo()
                    if not was_there:
                        self._drop(key)
                    raise

    def read(self, key: StreamKey) -> contextlib.AbstractContextManager[Stream]:
        """As `use`, for a caller that changes nothing."""
        return self.use(key)

    def forget(self, key: StreamKey) -> None:
        with self.use(key):
            self._drop(key)

    def describe(self, key: StreamKey) -> StreamInfo:
        # No lock, so that monitoring never waits for a batch.
        if stream := self.streams.get(key):
            return stream.describe()
        raise self._unknown(key)

    def list_names(self, owner: str) -> set[str]:
        return {key.name for key in list(self.streams) if key.owner == owner}

    def describe_some(self, owner: str, names: Sequence[str]) -> dict[str, StreamInfo]:
        found = (self.streams.get(StreamKey(owner, name)) for name in names)
        return {stream.name: stream.describe() for stream in found if stream}

    def set_shadow(self, owner: str, shadow: bool | None) -> None:
        others = {name: each for name, each in self.shadows.items() if name != owner}
        self.shadows = others if shadow is None else others | {owner: shadow}

    def lock_of(self, key: StreamKey) -> "threading.RLock":
        with self._books:
            return self._locks.setdefault(key, threading.RLock())

    def _exists(self, key: StreamKey) -> bool:
        return key in self.streams

    def _open(self, key: StreamKey, create: bool) -> Stream:
        stream = self.streams.get(key)
        if not stream:
            if not create:
                raise self._unknown(key)
            options.check_stream_name(key.name)
            self._check_count(len(self.streams))
            stream = self.create(key.name)
        if create and len(stream.bank) < stream.bank.capacity:
            self.check_memory(self._bytes_with(key, stream))
        self.streams[key] = stream
        return stream

    def _commit(self, key: StreamKey, stream: Stream) -> None:
        """Makes a change last, or raises. In memory, it only has to fit."""
        if stream.count_bytes() > self._sizes.get(key, 0):
            self.check_memory(self._bytes_with(key, stream))

    def _drop(self, key: StreamKey) -> None:
        self.streams.pop(key, None)
        self._count(key)

    def _bytes_with(self, key: StreamKey, stream: Stream) -> int:
        return self.bytes_held - self._sizes.get(key, 0) + stream.count_bytes()

    def _count(self, key: StreamKey) -> None:
        with self._books:
            self.bytes_held -= self._sizes.pop(key, 0)
            if stream := self.streams.get(key):
                self._sizes[key] = stream.count_bytes()
                self.bytes_held += self._sizes[key]

    def _check_count(self, count: int) -> None:
        if count >= self.max_streams:
            raise TooManyStreamsError(
                f"The limit of {self.max_streams} streams is reached: "
                "forget one, or raise max_streams."
            )

    def check_memory(self, needed: int) -> None:
        if needed > self.memory_mb * 2**20:
            raise TooManyStreamsError(
                f"Streams would need {needed >> 20} MiB, over the limit of {self.memory_mb} MiB: "
                "forget one, turn a learner off, or raise stream_memory."
            )

    def _unknown(self, key: StreamKey) -> UnknownStreamError:
        return UnknownStreamError(f"There is no stream named {key.name[:200]!r}.")
