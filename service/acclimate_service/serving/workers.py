"""Runs each stream's work in order, on threads that keep slow streams from holding up the rest."""

import asyncio
import contextlib
import contextvars
import logging
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal
from weakref import WeakValueDictionary

import torch

from acclimate.types import StreamKey

type Kind = Literal["quick", "step", "slow"]
"""`slow` is for what may wait for the store, or runs a learner's weights without a step."""
logger = logging.getLogger(__name__)

# Few, since memory grows with every thread that runs torch. Steps take turns in any case.
_THREADS: dict[Kind, int] = {"quick": 2, "step": 1, "slow": 4}


class Workers:
    def __init__(self) -> None:
        self._pools = {kind: ThreadPoolExecutor(count, kind) for kind, count in _THREADS.items()}
        self._turns = WeakValueDictionary[StreamKey, asyncio.Lock]()
        self._queues = WeakValueDictionary[StreamKey, asyncio.Lock]()
        self._confine_quick_threads()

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

    def _confine_quick_threads(self) -> None:
        """Their operations are small, and helper threads would only spin on the engines' cores."""
        cores, everyone = torch.get_num_threads(), threading.Barrier(_THREADS["quick"])

        def confine(_: int) -> None:
            # A thread's first use of torch would set the number back.
            torch.get_num_threads()
            torch.set_num_threads(1)
            everyone.wait()

        list(self._pools["quick"].map(confine, range(everyone.parties)))
        # Each call also sets the default of threads that are yet to start.
        torch.set_num_threads(cores)


def _log_late_error(finished: asyncio.Future[Any]) -> None:
    if error := finished.exception():
        logger.error("A request failed after its client had gone.", exc_info=error)
