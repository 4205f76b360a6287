"""Sends the planned images, at a fixed concurrency or at a fixed rate, and records the outcome."""

import asyncio
import contextlib
import secrets
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from acclimate import AcclimateError, BadImagesError, ImageError, SettingError, StreamInfo
from acclimate_service.cli.replay.feedback import Labeller
from acclimate_service.cli.replay.plan import Item
from acclimate_service.cli.replay.target import Answer, Target

_BATCHES_READ_AHEAD = 4

type Batch = dict[int, bytes]
"""Encoded images, by their position in the plan."""
Answered = Sequence[tuple[Item, Answer]]


@dataclass(frozen=True, kw_only=True)
class Load:
    batch_size: int = 32
    streams: int = 1
    stream: str | None = None
    concurrency: int | None = None
    rate: float | None = None
    orders: int | None = None

    def __post_init__(self) -> None:
        if self.rate and self.concurrency:
            raise SettingError("Give either --rate or --concurrency, not both.")
        if self.stream and self.streams > 1:
            raise SettingError("Give either --stream or --streams, not both.")
        if self.stream and (self.orders or 1) > 1:
            raise SettingError("Each of --orders needs a new stream: leave --stream out.")


@dataclass
class Record:
    items: Sequence[Item]
    answers: dict[int, Answer] = field(default_factory=dict)
    """By position in the plan."""
    latencies: list[float] = field(default_factory=list)
    """Seconds, for each request that succeeded."""
    errors: Counter[str] = field(default_factory=Counter)
    skipped: dict[Path, str] = field(default_factory=dict)
    requests: int = 0
    labels_given: int = 0
    seconds: float = 0.0
    largest_lag: float = 0.0
    """At a fixed rate: the longest that this process itself was late with a request."""
    streams: list[StreamInfo] = field(default_factory=list)
    """As they were at the end."""

    @property
    def answered(self) -> Answered:
        return [(self.items[at], answer) for at, answer in sorted(self.answers.items())]


class Sender:
    def __init__(
        self,
        target: Target,
        items: Sequence[Item],
        load: Load,
        labeller: Labeller,
        progress: Callable[[int], object],
    ) -> None:
        self._target = target
        self._items = items
        self._load = load
        self._labeller = labeller
        self._progress = progress
        self._record = Record(items)

    async def run(self) -> Record:
        async with self._open_streams() as streams:
            await self._send_all(streams)
            with contextlib.suppress(AcclimateError):
                for name in streams:
                    self._record.streams.append(await self._target.describe(name))
        return self._record

    async def _send_all(self, streams: Sequence[str]) -> None:
        slots = asyncio.Semaphore(self._load.concurrency or 1)
        async with asyncio.TaskGroup() as requests:
            number, started = 0, 0.0
            async for batch in self._read_batches():
                started = started or time.perf_counter()
                if self._load.rate:
                    # Latency counts from when a request was due, so that no stall is hidden.
                    due = started + number / self._load.rate
                    await asyncio.sleep(due - time.perf_counter())
                    lag = time.perf_counter() - due
                    self._record.largest_lag = max(self._record.largest_lag, lag)
                else:
                    await slots.acquire()
                    due = time.perf_counter()
                stream = streams[number % len(streams)]
                request = requests.create_task(self._send(batch, stream, due, started))
                request.add_done_callback(lambda _: slots.release())
                number += 1

    @contextlib.asynccontextmanager
    async def _open_streams(self) -> AsyncIterator[list[str]]:
        if self._load.stream:
            await self._target.open_stream(self._load.stream)
            yield [self._load.stream]
            return
        # New names, so that a replay neither reads nor disturbs a live server's streams.
        run = secrets.token_hex(4)
        streams = []
        try:
            for number in range(self._load.streams):
                await self._target.open_stream(name := f"replay-{run}-{number}")
                streams.append(name)
            yield streams
        finally:
            # A server that died in mid-run must not cost the report.
            with contextlib.suppress(AcclimateError):
                for name in streams:
                    await self._target.forget(name)

    async def _read_batches(self) -> AsyncIterator[Batch]:
        loop = asyncio.get_running_loop()
        reading = deque[asyncio.Future[Batch]]()
        for start in range(0, len(self._items), self._load.batch_size):
            reading.append(loop.run_in_executor(None, self._read_batch, start))
            if len(reading) > _BATCHES_READ_AHEAD:
                yield await reading.popleft()
        while reading:
            yield await reading.popleft()

    def _read_batch(self, start: int) -> Batch:
        batch = {}
        for at, item in enumerate(self._items[start : start + self._load.batch_size], start):
            try:
                batch[at] = item.read()
            except ImageError as error:
                self._skip(at, str(error))
        return batch

    async def _send(self, batch: Batch, stream: str, due: float, started: float) -> None:
        while batch:
            positions = list(batch)
            try:
                logits = [self._items[at].logits for at in positions if self._items[at].logits]
                answers = await self._target.predict(list(batch.values()), stream, logits or None)
            except BadImagesError as error:
                for at, reason in error.reasons.items():
                    self._skip(positions[at], reason)
                    del batch[positions[at]]
                continue
            except AcclimateError as error:
                self._record.errors[str(error)] += 1
            else:
                self._record.latencies.append(time.perf_counter() - due)
                self._record.answers.update(zip(positions, answers, strict=True))
                await self._give_feedback(positions, stream)
            self._record.requests += 1
            self._record.seconds = time.perf_counter() - started
            self._progress(len(batch))
            return

    async def _give_feedback(self, positions: Sequence[int], stream: str) -> None:
        images = [(self._record.answers[at].id, self._items[at].class_index) for at in positions]
        if due := self._labeller.watch(stream, images):
            try:
                labels = self._labeller.label(await self._target.suggest(due, stream))
                await self._target.feedback(labels, stream)
                self._record.labels_given += len(labels)
            except AcclimateError as error:
                self._record.errors[f"feedback: {error}"] += 1

    def _skip(self, position: int, reason: str) -> None:
        self._record.skipped[self._items[position].path] = reason
        self._progress(1)
