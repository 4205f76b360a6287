"""Runs each stream's work in order, on threads that keep slow streams from holding up the rest."""

import asyncio
import contextvars
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, TypeVar
from weakref import WeakValueDictionary

from acclimate.registry import StreamKey

T = TypeVar("T")
Lane = Literal["label", "learn", "store"]

logger = logging.getLogger(__name__)

# Few, since memory grows with every thread that runs torch. One step at a time bounds its peak.
_THREADS: dict[Lane, int] = {"label": 2, "learn": 1, "store": 4}


class Lanes:
    def __init__(self) -> None:
        self._pools = {lane: ThreadPoolExecutor(count, lane) for lane, count in _THREADS.items()}
        self._turns = WeakValueDictionary[StreamKey, asyncio.Lock]()

    async def run(self, key: StreamKey, choose: Callable[[], Lane], work: Callable[[], T]) -> T:
        """Waits for the stream's earlier work. Once begun, `work` is finished even if cancelled."""
        turn = self._turns.setdefault(key, asyncio.Lock())
        await turn.acquire()
        running = self._pools[choose()].submit(contextvars.copy_context().run, work)
        finished = asyncio.wrap_future(running)
        finished.add_done_callback(lambda _: turn.release())
        try:
            return await asyncio.shield(finished)
        except asyncio.CancelledError:
            if not running.cancel():
                finished.add_done_callback(_log_late_error)
            raise

    def close(self) -> None:
        for pool in self._pools.values():
            pool.shutdown()


def _log_late_error(finished: asyncio.Future[Any]) -> None:
    if error := finished.exception():
        logger.error("A request failed after its client had gone.", exc_info=error)
