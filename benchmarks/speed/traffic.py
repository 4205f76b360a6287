"""The clients that apply a load to any server."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Self

import httpx
import numpy as np

from benchmarks.speed.scenes import File
from benchmarks.speed.servers import Running


@dataclass
class Traffic:
    """One stream. It is sent each file in turn, whatever is being measured."""

    server: Running
    stream: str
    files: Iterator[File]
    client: httpx.AsyncClient
    is_right: list[bool] = field(default_factory=list)
    """For each answer of the last measurement whose truth is known."""

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, server: Running, stream: str, files: Sequence[File]) -> AsyncIterator[Self]:
        limits = httpx.Limits(max_connections=None, keepalive_expiry=2)
        async with httpx.AsyncClient(timeout=900, limits=limits) as client:
            yield cls(server, stream, cycle(files), client)

    async def send(self, images: int) -> None:
        files = list(islice(self.files, images))
        (request := self.server.post(self.stream, [each.content for each in files])).read()
        reply = (await self.client.send(request)).raise_for_status()
        answers = zip(files, self.server.read_classes(reply.json()), strict=True)
        self.is_right += [truth == found for (_, truth), found in answers if truth is not None]

    async def saturate(self, images: int, clients: int, seconds: float) -> float:
        """Images per second, for clients that never pause."""
        started, self.is_right = time.perf_counter(), []

        async def keep_posting() -> int:
            answered = 0
            while time.perf_counter() - started < seconds:
                await self.send(images)
                answered += images
            return answered

        answered = await asyncio.gather(*(keep_posting() for _ in range(clients)))
        return sum(answered) / (time.perf_counter() - started)

    async def pace(self, rate: float, seconds: float) -> list[float]:
        """Milliseconds for single images that come at a fixed rate, even if replies are late."""

        async def post_at(due: float) -> float:
            await asyncio.sleep(due - time.perf_counter())
            await self.send(1)
            return 1000 * (time.perf_counter() - due)

        times = time.perf_counter() + np.arange(0, seconds, 1 / rate)
        return await asyncio.gather(*map(post_at, times))

    async def time_beside(self, bulk: Traffic, images: int) -> list[float]:
        """Milliseconds for single images, for as long as another stream's one request takes."""
        large, times = asyncio.create_task(bulk.send(images)), []
        await asyncio.sleep(0.2)
        while not large.done():
            times += await self.pace(1, 1)
            await asyncio.sleep(0.2)
        await large
        return times
