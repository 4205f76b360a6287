"""Runs the frozen models on what is waiting, in small batches. The streams take turns."""

import asyncio
import threading
import time
from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import accumulate, batched, pairwise

from acclimate.streams import Encoded, PreparedImage, Router, StreamManager, start_light_workers
from acclimate.types import StreamKey
from acclimate_service.telemetry.metrics import Metrics

# With several batches under way, the engines have passes to run while one is put together or
# ended. One more thread is left for the other streams.
_BATCHES_A_STREAM = 2


@dataclass(frozen=True)
class _Job:
    key: StreamKey
    images: Sequence[PreparedImage]
    router: Router | None
    future: Future[Encoded] = field(default_factory=Future)
    queued_at: float = field(default_factory=time.perf_counter)

    @property
    def kind(self) -> tuple[bool, bool]:
        """Jobs of one kind can merge. Exact images run on an engine of their own."""
        return self.images[0].is_exact, self.router is None


class Batcher:
    def __init__(self, manager: StreamManager, metrics: Metrics) -> None:
        self._encoder = manager.encoder
        self._metrics = metrics
        self._jobs: dict[StreamKey, deque[_Job]] = {}
        """The stream whose turn it is comes first."""
        self._lock = threading.Lock()
        self._running = Counter[StreamKey]()
        is_concurrent = self._encoder.is_concurrent
        self._idle = _BATCHES_A_STREAM + 1 if is_concurrent else 1
        start = start_light_workers if is_concurrent else ThreadPoolExecutor
        self._threads = start(self._idle, "models")

    async def encode(
        self, key: StreamKey, images: Sequence[PreparedImage], router: Router | None
    ) -> Encoded:
        """Cancel it, and the images that are still waiting never reach the models.

        With a `router`, the extractors run only on the images that it picks.
        """
        parts = batched(images, self._encoder.best_batch, strict=False)
        jobs = [_Job(key, part, router) for part in parts]
        with self._lock:
            self._jobs.setdefault(key, deque()).extend(jobs)
            for _ in jobs[: self._idle]:
                self._threads.submit(self._work)
                self._idle -= 1
        try:
            found = await asyncio.gather(*(asyncio.wrap_future(job.future) for job in jobs))
        finally:
            for job in jobs:
                job.future.cancel()
        return found[0] if len(found) == 1 else Encoded.join(found)

    def close(self) -> None:
        """Finishes what is queued."""
        self._threads.shutdown()

    def _work(self) -> None:
        while taken := self._take():
            keys = Counter({job.key for job in taken})
            if jobs := [job for job in taken if job.future.set_running_or_notify_cancel()]:
                for job in jobs:
                    waited = time.perf_counter() - job.queued_at
                    self._metrics.stage_seconds.labels("queue").observe(waited)
                self._run_batch(jobs)
            with self._lock:
                self._running -= keys

    def _take(self) -> list[_Job]:
        """Nothing waits for company: batches form under load."""
        jobs, room = list[_Job](), self._encoder.best_batch

        def fits(job: _Job) -> bool:
            if self._running[job.key] >= _BATCHES_A_STREAM:
                return False
            return not jobs or (len(job.images) <= room and job.kind == jobs[0].kind)

        with self._lock:
            while key := next((key for key in self._jobs if fits(self._jobs[key][0])), None):
                jobs.append((waiting := self._jobs.pop(key)).popleft())
                room -= len(jobs[-1].images)
                if waiting:
                    self._jobs[key] = waiting
            self._running.update({job.key for job in jobs})
            self._idle += not jobs
        return jobs

    def _run_batch(self, jobs: Sequence[_Job]) -> None:
        self._metrics.batch_size.observe(sum(len(job.images) for job in jobs))
        try:
            with self._metrics.stage_seconds.labels("encode").time():
                parts = self._encode(jobs)
        except Exception as error:
            if len(jobs) == 1:
                jobs[0].future.set_exception(error)
            else:
                # One request must not fail the others.
                for job in jobs:
                    self._run_batch([job])
            return
        for job, part in zip(jobs, parts, strict=True):
            job.future.set_result(part)

    def _encode(self, jobs: Sequence[_Job]) -> list[Encoded]:
        images = [image for job in jobs for image in job.images]
        batch = self._encoder.encode(images, lazy=jobs[0].router is not None)
        ends = accumulate((len(job.images) for job in jobs), initial=0)
        spans = [range(*pair) for pair in pairwise(ends)]
        examined = [
            span[at]
            for job, span in zip(jobs, spans, strict=True)
            if job.router
            for at in job.router.route(batch.select(span)).examined
        ]
        return list(map(self._encoder.extract(batch, examined).select, spans))
