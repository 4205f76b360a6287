"""The background work of durable streams: writing, renewing leases, and freeing memory."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable

import torch

from acclimate.errors import StateError
from acclimate_service.storage import LeaseHeldError, LeaseLostError, OutOfStepError
from acclimate_service.storage.opening import check_identity
from acclimate_service.storage.pool import DurableRegistry, UnreadableError
from acclimate_service.storage.stored_stream import Link

logger = logging.getLogger(__name__)

IDLE_SECONDS = 600
_TICK_SECONDS = 1.0
# Under load, one stream's fits and weights are written this often. When it is quiet, all are.
_BULK_SECONDS = 10.0
_MEMORY_KEPT = 0.9


class Keeper:
    def __init__(self, registry: DurableRegistry, identity: str) -> None:
        self.store = registry.store
        self.registry = registry
        self._identity = identity
        self._token = self.store.ping()
        self._bulk_at = time.monotonic()
        self._stopping = threading.Event()
        # Two threads, so that a long write does not cost the leases.
        self._threads = [
            threading.Thread(target=self._repeat, args=[work], name="keeper", daemon=True)
            for work in (self._write_round, self._renew)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def is_failing(self) -> bool:
        return bool(self.registry.outage or self.registry.write_failure)

    def count_unsaved(self) -> int:
        links = list(self.registry.links.values())
        return sum(bool(link.blocked) or not link.is_saved for link in links)

    def close(self) -> None:
        """Writes all that is left. Raises if anything could not be."""
        self._stopping.set()
        for thread in self._threads:
            thread.join()
        registry, failures = self.registry, []
        for link in list(registry.links.values()):
            try:
                with registry.lock_of(link.key), torch.no_grad():
                    self._reconnect(link)
                    if not link.blocked:
                        link.save(self.store, registry.holder, bulk=True)
            except LeaseLostError:
                pass
            except StateError as error:
                failures.append(error)
                if registry.outage:
                    break
        with contextlib.suppress(StateError):
            self.store.renew(registry.holder, 0)
        if failures:
            raise StateError(f"{failures[0]} The latest images of some streams are not stored.")

    def _repeat(self, work: Callable[[], None]) -> None:
        with torch.no_grad():
            while not self._stopping.wait(_TICK_SECONDS):
                was_failing = self.is_failing
                try:
                    work()
                except Exception:
                    logger.exception("Keeping the streams failed.")
                if self.is_failing and not was_failing:
                    cause = self.registry.outage or self.registry.write_failure
                    logger.error("%s Predictions go on; feedback is refused.", cause)
                elif was_failing and not self.is_failing:
                    logger.info("The store works again.")

    def _renew(self) -> None:
        registry = self.registry
        try:
            token = self.store.ping()
            if token != self._token or registry.outage:
                # It may have come back empty, or behind. The next write of each stream will tell.
                check_identity(registry.store, self._identity)
                for link in list(registry.links.values()):
                    link.is_dirty = True
            registry.read_shadows(restore_lost=token != self._token)
            self._token, registry.outage = token, None
        except StateError as error:
            registry.outage = error
        # A store that can only be read fails the writes too, and is reported there.
        if registry.links and not registry.outage:
            with contextlib.suppress(StateError):
                registry.store.renew(registry.holder)

    def _write_round(self) -> None:
        registry, now = self.registry, time.monotonic()
        if registry.outage:
            return
        links = sorted(registry.links.values(), key=lambda link: link.bulk_checked_at)
        is_quiet = all(now - link.used_at > _TICK_SECONDS for link in links)
        failure = None
        for link in links:
            is_due = now - self._bulk_at > _BULK_SECONDS
            has_bulk = link.used_at > link.bulk_checked_at and (is_quiet or is_due)
            if link.is_saved and not (has_bulk or link.blocked):
                continue
            try:
                self._write(link, bulk=has_bulk)
            except OutOfStepError:
                pass
            except LeaseLostError as error:
                logger.warning(str(error), extra={"stream": link.key.name})
            except StateError as error:
                failure = error
            if registry.outage or self._stopping.is_set():
                return
        registry.write_failure = failure
        registry.evict_down_to(int(_MEMORY_KEPT * (registry.memory_mb << 20)), IDLE_SECONDS)

    def _write(self, link: Link, *, bulk: bool) -> None:
        with self.registry.try_lock(link) as locked:
            if locked:
                self._reconnect(link)
                link.stage(bulk=bulk)
                if bulk:
                    self._bulk_at = link.bulk_checked_at = time.monotonic()
        link.write(self.store, self.registry.holder)

    def _reconnect(self, link: Link) -> None:
        if link.blocked and not isinstance(link.blocked, UnreadableError):
            with contextlib.suppress(LeaseHeldError):
                self.registry.reconnect(link)
