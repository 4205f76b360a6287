"""Runs each stream's work in order, on threads that keep slow streams from holding up the rest."""

import asyncio
import contextlib
import contextvars
import logging
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal
from weakref import WeakValueDictionary

from acclimate.streams import start_light_workers
from acclimate.types import StreamKey

type Kind = Literal["quick", "refit", "step", "slow"]
"""`slow` is for what may wait for the store, or runs a learner's weights without a step."""
logger = logging.getLogger(__name__)

# Few, since memory grows with every thread that runs torch. Steps take turns in any case.
_THREADS: dict[Kind, int] = {"quick": 2, "refit": 1, "step": 1, "slow": 4}
_LIGHT = ("quick", "refit")


class Workers:
    def __init__(self) -> None:
        self._pools = {
            kind: (start_light_workers if kind in _LIGHT else ThreadPoolExecutor)(count, kind)
            for kind, count in _THREADS.items()
        }
        self._turns = WeakValueDictionary[StreamKey, asyncio.Lock]()
        self._queues = WeakValueDictionary[StreamKey, asyncio.Lock]()

    @contextlib.contextmanager
    def queue(self, key: StreamKey) -> Iterator[Awaitable[object]]:
        """Takes a place behind the stream's earlier changes. Await the result before making one."""
        lock = self._queues.setdefault(key, asyncio.Lock())
        at_front = asyncio.ensure_future(lock.acquire())
        try:
            yield at_front
        finally:
            if not (at_front.cancel() or at_front.cancelled()):
                lock.release()

    async def run[T](self, key: StreamKey, choose: Callable[[], Kind], work: Callable[[], T]) -> T:
        """Waits for the stream's earlier work. Once begun, `work` is finished even if cancelled."""
        running, finished = await self._submit(key, choose, work)
        try:
            return await asyncio.shield(finished)
        except asyncio.CancelledError:
            if not running.cancel():
                finished.add_done_callback(_log_late_error)
            raise

    async def start(self, key: StreamKey, kind: Kind, work: Callable[[], object]) -> None:
        """As `run`, but only the stream's later work waits for it."""
        _, finished = await self._submit(key, lambda: kind, work)
        finished.add_done_callback(_log_late_error)

    async def _submit[T](
        self, key: StreamKey, choose: Callable[[], Kind], work: Callable[[], T]
    ) -> tuple[Future[T], asyncio.Future[T]]:
        turn = self._turns.setdefault(key, asyncio.Lock())
        await turn.acquire()
        running = self._pools[choose()].submit(contextvars.copy_context().run, work)
        finished = asyncio.wrap_future(running)
        finished.add_done_callback(lambda _: turn.release())
        return running, finished

    def close(self) -> None:
        for pool in self._pools.values():
            pool.shutdown()


def _log_late_error(finished: asyncio.Future[Any]) -> None:
    if error := finished.exception():
        logger.error("Work on a stream failed when no client was waiting.", exc_info=error)
