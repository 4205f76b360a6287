"""Runs the frozen models on what is waiting, in small batches. The streams take turns."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import accumulate, batched, pairwise

from acclimate.streams import Encoded, PreparedImage, Router, StreamManager, start_light_workers
from acclimate.types import StreamKey
from acclimate_service.telemetry.metrics import Metrics


@dataclass(frozen=True)
class _Job:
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
        # With several, the engines have passes to run while a batch is put together or ended.
        self._threads = (
            start_light_workers(3, "models")
            if self._encoder.is_concurrent
            else ThreadPoolExecutor(1, "models")
        )

    async def encode(
        self, key: StreamKey, images: Sequence[PreparedImage], router: Router | None
    ) -> Encoded:
        """Cancel it, and the images that are still waiting never reach the models.

        With a `router`, the extractors run only on the images that it picks.
        """
        parts = batched(images, self._encoder.best_batch, strict=False)
        jobs = [_Job(part, router) for part in parts]
        with self._lock:
            self._jobs.setdefault(key, deque()).extend(jobs)
        for _ in jobs:
            self._threads.submit(self._work)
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
        if jobs := [job for job in self._take() if job.future.set_running_or_notify_cancel()]:
            for job in jobs:
                waited = time.perf_counter() - job.queued_at
                self._metrics.stage_seconds.labels("queue").observe(waited)
            self._run_batch(jobs)

    def _take(self) -> list[_Job]:
        """Nothing waits for company: batches form under load."""
        jobs, room = list[_Job](), self._encoder.best_batch
        with self._lock:
            while self._jobs:
                key, waiting = next(iter(self._jobs.items()))
                if jobs and (len(waiting[0].images) > room or waiting[0].kind != jobs[0].kind):
                    break
                jobs.append(waiting.popleft())
                room -= len(jobs[-1].images)
                del self._jobs[key]
                if waiting:
                    self._jobs[key] = waiting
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
