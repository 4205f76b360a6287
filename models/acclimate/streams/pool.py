"""Holds the streams: one user of each at a time, and a bound on their number and memory."""

import contextlib
import threading
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from weakref import WeakValueDictionary

from acclimate.errors import TooManyStreamsError, UnknownStreamError
from acclimate.options import Quota, StreamSettings, check_stream_name
from acclimate.streams.factory import StreamFactory
from acclimate.streams.stream import Stream
from acclimate.types import StreamInfo, StreamKey


class StreamPool:
    """In memory alone. The service's subclass keeps streams in a store as well."""

    def __init__(self, factory: StreamFactory, owners: Collection[str] = ("",)) -> None:
        self.factory, self.owners = factory, owners
        self.streams: dict[StreamKey, Stream] = {}
        self.shadows: dict[str, bool] = {}
        """By owner: shadow mode, where it was switched after the start."""
        self.count = Quota(factory.options.max_streams, owners)
        self.memory = Quota(factory.options.stream_memory << 20, owners)
        self.bytes_held = 0
        self._sizes: dict[StreamKey, int] = {}
        self._locks = WeakValueDictionary[StreamKey, threading.RLock]()
        self._accounting = threading.Lock()
        # A learner that does not suit the model or the limit fails now, not at the first image.
        self._check_fits_alone(factory.create(""))

    @contextlib.contextmanager
    def use(self, key: StreamKey, *, create: bool = False) -> Iterator[Stream]:
        with self.lock_of(key):
            stream = self._open(key, create)
            try:
                yield stream
            finally:
                self._measure(key)

    def read(self, key: StreamKey) -> contextlib.AbstractContextManager[Stream]:
        """As `use`, for a caller that changes nothing."""
        return self.use(key)

    def inspect(self, key: StreamKey) -> contextlib.AbstractContextManager[Stream]:
        """As `read`, but it fails where that would give an empty stand-in."""
        return self.read(key)

    @contextlib.contextmanager
    def change(self, key: StreamKey, *, create: bool = False) -> Iterator[Stream]:
        """For labels and settings: if the change cannot be made or kept, it is undone."""
        with self.lock_of(key):
            was_there = self._exists(key)
            with self.use(key, create=create and not was_there) as stream:
                before, size = stream.state_dict(), stream.count_bytes()
                try:
                    yield stream
                    if stream.count_bytes() > (size if was_there else 0):
                        self._check_memory(key, stream)
                    self._commit(key)
                except BaseException:
                    stream.load_state_dict(before)
                    if not was_there:
                        self._drop(key)
                    raise

    def forget(self, key: StreamKey) -> None:
        with self.use(key):
            self._drop(key)

    def scrub(self) -> None:
        """Clears what a store still holds of erased data."""

    def describe(self, key: StreamKey) -> StreamInfo:
        # No lock, so that monitoring never waits for a batch.
        if stream := self.streams.get(key):
            return stream.describe()
        raise self._unknown(key)

    def peek_settings(self, key: StreamKey) -> StreamSettings:
        """With no wait for the stream's lock. Of one that is not in memory, the defaults."""
        return (
            stream.settings if (stream := self.streams.get(key)) else self.factory.config.defaults
        )

    def preload(self, key: StreamKey) -> None:
        """Brings the stream into memory, if it is kept anywhere else."""

    def list_names(self, owner: str) -> set[str]:
        return {key.name for key in list(self.streams) if key.owner == owner}

    def describe_some(self, owner: str, names: Sequence[str]) -> dict[str, StreamInfo]:
        found = (self.streams.get(StreamKey(owner, name)) for name in names)
        return {stream.name: stream.describe() for stream in found if stream}

    def set_shadow(self, owner: str, shadow: bool | None) -> None:
        others = {name: each for name, each in self.shadows.items() if name != owner}
        self.shadows = others if shadow is None else others | {owner: shadow}

    def lock_of(self, key: StreamKey) -> threading.RLock:
        with self._accounting:
            return self._locks.setdefault(key, threading.RLock())

    def _exists(self, key: StreamKey) -> bool:
        return key in self.streams

    def _open(self, key: StreamKey, create: bool) -> Stream:
        if not (stream := self.streams.get(key)):
            if not create:
                raise self._unknown(key)
            check_stream_name(key.name)
            self._check_count(key.owner, self.count.used)
            stream = self.factory.create(key.name)
        if create and len(stream.bank) < stream.bank.capacity:
            self._check_memory(key, stream)
        self.streams[key] = stream
        return stream

    def _commit(self, key: StreamKey) -> None:
        """Makes a change last, or raises."""

    def _drop(self, key: StreamKey) -> None:
        self.streams.pop(key, None)
        self._measure(key)

    def _measure(self, key: StreamKey) -> None:
        size = stream.count_bytes() if (stream := self.streams.get(key)) else 0
        with self._accounting:
            before = self._sizes.pop(key, 0)
            if size:
                self._sizes[key] = size
            self.bytes_held += size - before
            self.memory.used[key.owner] += size - before
            self.count.used[key.owner] += bool(size) - bool(before)

    def _check_count(self, owner: str, counts: Counter[str]) -> None:
        if not self.count.allows(owner, 1, counts):
            raise TooManyStreamsError(
                f"{self.count.describe('streams')}: forget one, or raise max_streams."
            )

    def _check_memory(self, key: StreamKey, stream: Stream) -> None:
        if not self.memory.allows(key.owner, stream.count_bytes() - self._sizes.get(key, 0)):
            raise self._too_large()

    def _check_fits_alone(self, stream: Stream) -> None:
        if stream.count_bytes() > self.memory.limit:
            raise self._too_large()

    def _too_large(self) -> TooManyStreamsError:
        return TooManyStreamsError(
            f"{self.memory.describe('MiB for streams', 2**20)}: "
            "forget one, turn a learner off, or raise stream_memory."
        )

    def _unknown(self, key: StreamKey) -> UnknownStreamError:
        return UnknownStreamError(f"There is no stream named {key.name[:200]!r}.")
