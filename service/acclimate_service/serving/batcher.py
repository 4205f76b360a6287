"""The one thread that runs the frozen models. It encodes whatever is waiting as one batch."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from acclimate.streams import Encoded, PreparedImage, StreamManager
from acclimate_service.telemetry.metrics import Metrics

# Requests are merged up to this many images. Past it, a CPU gains nothing and answers wait.
_BATCH_LIMITS = {"cpu": 16, "cuda": 256}


@dataclass(frozen=True)
class _Job:
    images: Sequence[PreparedImage]
    future: Future[Encoded] = field(default_factory=Future)
    queued_at: float = field(default_factory=time.perf_counter)

    def can_join(self, first: _Job, room: int) -> bool:
        """Exact images run on an engine of their own."""
        return len(self.images) <= room and self.images[0].is_exact == first.images[0].is_exact


class Batcher:
    def __init__(self, manager: StreamManager, metrics: Metrics) -> None:
        self._encoder = manager.encoder
        self._metrics = metrics
        self._jobs: deque[_Job] = deque()
        self._changed = threading.Condition()
        self._closing = False
        self._thread = threading.Thread(target=self._work, name="models", daemon=True)
        self._thread.start()

    def encode(self, images: Sequence[PreparedImage]) -> Future[Encoded]:
        """Cancel the future, and the images never reach the models."""
        job = _Job(images)
        with self._changed:
            self._jobs.append(job)
            self._changed.notify()
        return job.future

    def close(self) -> None:
        """Finishes what is queued."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        while taken := self._take():
            if jobs := [job for job in taken if job.future.set_running_or_notify_cancel()]:
                for job in jobs:
                    waited = time.perf_counter() - job.queued_at
                    self._metrics.stage_seconds.labels("queue").observe(waited)
                self._run_batch(jobs)

    def _take(self) -> list[_Job]:
        """Nothing waits for company: batches form under load."""
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._closing)
            jobs, room = list[_Job](), _BATCH_LIMITS[self._encoder.device.type]
            while self._jobs and (not jobs or self._jobs[0].can_join(jobs[0], room)):
                jobs.append(self._jobs.popleft())
                room -= len(jobs[-1].images)
            return jobs

    def _run_batch(self, jobs: Sequence[_Job]) -> None:
        images = [image for job in jobs for image in job.images]
        self._metrics.batch_size.observe(len(images))
        try:
            with self._metrics.stage_seconds.labels("encode").time():
                batch = self._encoder.encode(images)
                ends = list(accumulate(len(job.images) for job in jobs))
                parts = [batch.select(range(start, end)) for start, end in pairwise([0, *ends])]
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
