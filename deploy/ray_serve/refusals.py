"""Counts what a gateway refuses. A scrape reaches only one gateway, so a replica keeps the sum."""

import asyncio
import contextlib
from collections import Counter
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

_SECONDS_BETWEEN_REPORTS = 1


class Refusals:
    def __init__(self, replicas: Any) -> None:
        self._replicas = replicas
        self._unreported = Counter[tuple[str, int]]()
        self._reporting: asyncio.Task[None] | None = None

    def count(self, method: str, status: int) -> None:
        self._unreported[method, status] += 1
        if not self._reporting or self._reporting.done():
            self._reporting = asyncio.create_task(self._report())

    async def _report(self) -> None:
        """Together, so that a flood of refusals is no flood for the replicas."""
        while self._unreported:
            await asyncio.sleep(_SECONDS_BETWEEN_REPORTS)
            counts = self._unreported.copy()
            with contextlib.suppress(RayError, RayServeException):
                await self._replicas.count_refusals.remote(counts)
                self._unreported -= counts
