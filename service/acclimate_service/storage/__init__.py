"""Stores keep streams as named parts of bytes, and let one server at a time write each."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from acclimate.errors import StateError
from acclimate.types import StreamKey

STORES = {
    "redis": "acclimate_service.storage.redis_store:RedisStore",
    "rediss": "acclimate_service.storage.redis_store:RedisStore",
    "": "acclimate_service.storage.sqlite_store:SqliteStore",
}
LEASE_SECONDS = 5.0
# A deleted stream's record stays this long, to refuse a former holder that wakes up.
TOMBSTONE_SECONDS = 86_400


class LeaseHeldError(StateError):
    def __init__(self, seconds_left: float) -> None:
        super().__init__("Another server that uses the same state is writing this stream.")
        self.seconds_left = seconds_left


class LeaseLostError(StateError):
    def __init__(self) -> None:
        super().__init__("Another server that uses the same state has taken this stream over.")


class OutOfStepError(StateError):
    def __init__(self) -> None:
        super().__init__("The store's copy of this stream is not the one that was last written.")


class DiskFullError(StateError):
    """Unlike other faults of a store, it does not stop a server from starting."""


@dataclass(frozen=True)
class Write:
    parts: Mapping[str, bytes | None]
    """None removes a part."""
    summary: str | None
    """What lists show of the stream. None, with no parts and no `base`, deletes it."""
    base: int | None = None
    """The version that the parts change. None replaces whatever is stored."""


class Store(ABC):
    """Each call is atomic, and raises `StateError` if it fails. Threads may share a store.

    A *holder* is one run of one server. Its leases on streams last while it keeps renewing.
    """

    @abstractmethod
    def __init__(self, address: str) -> None: ...

    @abstractmethod
    def claim(self, identity: str) -> str:
        """Stores the identity of the models unless there is one, and returns the stored one."""

    @abstractmethod
    def read_claims(self) -> tuple[str | None, str | None]:
        """The identity and the class names, where they have been claimed."""

    def claim_class_names(self, names: str) -> str:
        """As `claim`, for the names that the classes had when the store first learned them."""
        return names

    @abstractmethod
    def ping(self) -> str:
        """Returns a token that changes whenever the store may have lost writes."""

    @abstractmethod
    def renew(self, holder: str, seconds: float = LEASE_SECONDS) -> None:
        """Extends all the holder's leases. With 0, ends them."""

    @abstractmethod
    def acquire(self, key: StreamKey, holder: str) -> None:
        """Renews, and takes the stream's lease, or raises `LeaseHeldError`."""

    @abstractmethod
    def release(self, key: StreamKey, holder: str) -> None: ...

    @abstractmethod
    def read(self, key: StreamKey) -> tuple[int, dict[str, bytes]]:
        """The version and the parts; no parts for an unknown stream."""

    @abstractmethod
    def write(self, key: StreamKey, holder: str, write: Write) -> int:
        """Returns the new version. Raises `LeaseLostError` if the lease has been anyone else's
        since, and `OutOfStepError` if the store is not at `write.base`, or has lost parts.
        """

    def delete(self, key: StreamKey, holder: str) -> None:
        """Takes the lease for it. It must work in a store that is full."""
        self.acquire(key, holder)
        self.write(key, holder, Write({}, None))
        with contextlib.suppress(StateError):
            self.release(key, holder)

    @abstractmethod
    def scrub(self) -> None:
        """Clears what its files still hold of parts that were replaced or removed."""

    @abstractmethod
    def list_owners(self) -> list[str]: ...

    @abstractmethod
    def list_names(self, owner: str) -> list[str]: ...

    @abstractmethod
    def read_summaries(self, owner: str, names: Sequence[str]) -> dict[str, str]:
        """Of those of the streams that exist."""

    def summarise(self, key: StreamKey) -> str | None:
        return self.read_summaries(key.owner, [key.name]).get(key.name)

    @abstractmethod
    def read_shadows(self) -> dict[str, bool]:
        """By owner: shadow mode, where it was switched while a server ran."""

    @abstractmethod
    def write_shadow(self, owner: str, shadow: bool | None) -> None:
        """None removes the entry."""

    @abstractmethod
    def count(self) -> int: ...

    def count_owned(self, owner: str) -> int:
        return len(self.list_names(owner))

    def measure_bytes(self) -> int:
        """0 if it cannot tell."""
        return 0

    @abstractmethod
    def close(self) -> None: ...
