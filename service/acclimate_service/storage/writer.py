"""The background work of durable streams: writing, renewing leases, and freeing memory."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable

from acclimate import StateError
from acclimate_service.storage import LeaseLostError, OutOfStepError
from acclimate_service.storage.expiry import expire_streams
from acclimate_service.storage.health import Health
from acclimate_service.storage.pool import DurablePool
from acclimate_service.storage.stored_stream import Status, StoredStream

logger = logging.getLogger(__name__)
IDLE_SECONDS = 600
_TICK_SECONDS = 1.0
# Under load, one stream's fits and weights are written this often. When it is quiet, all are.
_BULK_SECONDS = 10.0
_MEMORY_KEPT = 0.9


class BackgroundWriter:
    def __init__(self, pool: DurablePool) -> None:
        self._pool, self._health = pool, pool.health
        self._bulk_at = time.monotonic()
        self._stopping = threading.Event()
        # A thread each, so that a long write does not cost the leases.
        jobs = [(self._write_round, _TICK_SECONDS), (self._renew, _TICK_SECONDS)]
        if days := pool.settings.expire_days:
            jobs.append((lambda: expire_streams(pool, self._stopping), min(3600, 8640 * days)))
        self._threads = [
            threading.Thread(target=self._repeat, args=job, name="storage", daemon=True)
            for job in jobs
        ]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        """Writes all that is left. Raises if anything could not be."""
        self._stopping.set()
        for thread in self._threads:
            thread.join()
        self._renew()
        pool, failures = self._pool, []
        for stored in list(pool.stored.values()):
            try:
                with pool.lock_of(stored.key), contextlib.suppress(LeaseLostError):
                    if stored.status is Status.DETACHED:
                        pool.reconnect(stored)
                    if not stored.problem:
                        stored.save(final=True)
            except StateError as error:
                failures.append(error)
                if self._health.status is Health.DOWN:
                    break
        with contextlib.suppress(StateError):
            pool.store.renew(pool.holder, 0)
        if failures:
            raise StateError(f"{failures[0]} The latest images of some streams are not stored.")

    def _repeat(self, work: Callable[[], None], seconds: float) -> None:
        while not self._stopping.wait(seconds):
            try:
                work()
            except Exception:
                logger.exception("Background work on the store failed.")

    def _renew(self) -> None:
        pool = self._pool
        try:
            self._health.check(pool.synchronise)
        except StateError as error:
            self._health.note(Health.DOWN, error)
            return
        # A store that can only be read fails the writes too, and is reported there.
        with contextlib.suppress(StateError):
            if pool.stored:
                pool.store.renew(pool.holder)

    def _write_round(self) -> None:
        pool = self._pool
        # A round ends at its first failure, so the stream that failed goes last in the next.
        streams = sorted(pool.stored.values(), key=lambda each: each.flushed_at)
        self._ask_for_bulk(streams)
        try:
            for stored in streams:
                if self._health.status is Health.DOWN or self._stopping.is_set():
                    return
                if not stored.is_saved:
                    self._write(stored)
            for key in list(pool.unreleased):
                pool.unreleased.discard(key) if key in pool.stored else pool.hand_over(key)
        except StateError as error:
            self._health.note(Health.UNWRITABLE, error)
            return
        self._health.note(Health.UNWRITABLE, None)
        pool.evict_down_to(int(_MEMORY_KEPT * pool.memory.limit), IDLE_SECONDS)

    def _ask_for_bulk(self, streams: list[StoredStream]) -> None:
        now = time.monotonic()
        waiting = sorted((s for s in streams if s.used_at > s.bulk_at), key=lambda s: s.bulk_at)
        if any(now - each.used_at < _TICK_SECONDS for each in streams):
            waiting = waiting[: now - self._bulk_at > _BULK_SECONDS]
        for stored in waiting:
            stored.ask_for_bulk()
            self._bulk_at = now

    def _write(self, stored: StoredStream) -> None:
        with self._pool.try_lock(stored.key) as locked:
            if locked and stored.status is Status.DETACHED:
                self._pool.reconnect(stored)
            if locked:
                stored.stage()
        try:
            stored.flush()
        except (LeaseLostError, OutOfStepError) as error:
            logger.warning(str(error), extra={"stream": stored.key.name})
