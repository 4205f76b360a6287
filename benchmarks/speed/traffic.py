"""The kinds of load, and the clients that apply them to any server."""

import asyncio
import io
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, cycle, islice

import httpx
import numpy as np
from PIL import Image

from benchmarks.harness import measure_resident_mb
from benchmarks.speed.servers import Running


@dataclass(frozen=True)
class Workload:
    name: str
    images: int = 8
    """A request."""
    size: tuple[int, int] | None = None
    """None leaves the pictures as they are."""
    streams: int = 1
    bank: str = "full"

    @property
    def stream_names(self) -> list[str]:
        return [f"{self.bank} {self.name} {number}" for number in range(self.streams)]


WORKLOADS = [
    Workload("8 images"),
    Workload("1 image", images=1),
    Workload("64 images", images=64),
    Workload("thumbnails", size=(96, 72)),
    Workload("12 megapixels", size=(4000, 3000)),
    Workload("100 streams", streams=100),
    Workload("empty bank", bank="empty"),
]


@dataclass(frozen=True)
class Figures:
    images_a_second: float
    p50: float
    p99: float
    peak_mb: float


def resize_all(files: Sequence[bytes], size: tuple[int, int] | None) -> Sequence[bytes]:
    if not size:
        return files
    resized, is_large = [], size[0] > 1000
    # With a sensor's grain, a large file is as heavy as a phone's.
    grain = np.random.default_rng(0).integers(-6 * is_large, 1 + 6 * is_large, (*size[::-1], 1))
    for file in files[:32] if is_large else files:
        pixels = np.asarray(Image.open(io.BytesIO(file)).convert("RGB").resize(size)) + grain
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
            out := io.BytesIO(), "JPEG", quality=90
        )
        resized.append(out.getvalue())
    return resized


class Traffic:
    def __init__(self, server: Running, workload: Workload, files: Sequence[bytes]) -> None:
        self._server = server
        self._workload = workload
        self._requests = self._write_requests(cycle(files))
        self._peak_mb = 0.0

    async def measure(self, *, seconds: float, clients: int, images_a_second: float) -> Figures:
        """Throughput with `clients` that never pause, then latency at the fixed rate."""
        limits = httpx.Limits(max_connections=None, keepalive_expiry=2)
        async with httpx.AsyncClient(timeout=900, limits=limits) as self._client:
            # Each stream is seen once, and so is in memory.
            for name in self._workload.stream_names[1:]:
                await self._send(self._server.post(name, self._first_files[:1]))
            await self._saturate(seconds / 4, min(clients, 1 + 32 // self._workload.images))
            watching = asyncio.create_task(self._watch_memory())
            rate = await self._saturate(seconds, clients)
            latencies = await self._pace(seconds, self._workload.images / images_a_second)
            watching.cancel()
        p50, p99 = np.percentile(latencies, [50, 99]) * 1000
        return Figures(rate, p50, p99, self._peak_mb)

    def _write_requests(self, files: Iterator[bytes]) -> Iterator[httpx.Request]:
        self._first_files = [next(files)]
        names, size = cycle(self._workload.stream_names), self._workload.images
        return (self._server.post(name, list(islice(files, size))) for name in names)

    async def _send(self, request: httpx.Request | None = None) -> None:
        request = request or next(self._requests)
        request.read()
        (await self._client.send(request)).raise_for_status()

    async def _saturate(self, seconds: float, clients: int) -> float:
        started, answered = time.perf_counter(), count()

        async def keep_posting() -> None:
            while time.perf_counter() - started < seconds:
                await self._send()
                next(answered)

        await asyncio.gather(*(keep_posting() for _ in range(clients)))
        return next(answered) * self._workload.images / (time.perf_counter() - started)

    async def _pace(self, seconds: float, interval: float) -> list[float]:
        async def post_at(due: float) -> float:
            await asyncio.sleep(due - time.perf_counter())
            await self._send()
            return time.perf_counter() - due

        times = time.perf_counter() + np.arange(0, seconds, interval)
        return await asyncio.gather(*map(post_at, times))

    async def _watch_memory(self) -> None:
        while True:
            self._peak_mb = max(self._peak_mb, measure_resident_mb(self._server.pid))
            await asyncio.sleep(0.7)
