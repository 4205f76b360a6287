"""The one thread that runs the models. It encodes whatever is waiting as one batch."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from acclimate import AcclimateError, Adapter, Prediction
from acclimate.encoder import Encoded, PreparedImage
from acclimate.errors import first_line
from acclimate_service.errors import InferenceError
from acclimate_service.metrics import Metrics

T = TypeVar("T")

logger = logging.getLogger(__name__)

# Requests are merged up to this many images. Past it, a CPU gains nothing and answers wait.
_BATCH_LIMITS = {"cpu": 32, "cuda": 256}


@dataclass(frozen=True)
class _Job:
    """Images to encode, or none, and then what to do with them."""

    images: Sequence[PreparedImage]
    finish: Callable[..., Any]
    future: Future[Any] = field(default_factory=Future)
    queued_at: float = field(default_factory=time.perf_counter)


class Scheduler:
    def __init__(self, load: Callable[[], Adapter], metrics: Metrics) -> None:
        """Returns once the models are loaded and warm."""
        self.healthy = True
        self._metrics = metrics
        self._jobs: deque[_Job] = deque()
        self._changed = threading.Condition()
        self._closing = False
        # A daemon, so that Ctrl-C ends a long download.
        self._thread = threading.Thread(target=self._work, name="models", daemon=True)
        self._thread.start()
        self.adapter = self.call(load).result()
        self.call(self.adapter.warm_up).result()

    def call(self, function: Callable[[], T]) -> Future[T]:
        """Runs a function between batches, after the work that came before it."""
        return self._submit(_Job((), function))

    def predict(
        self, images: Sequence[PreparedImage], answer: Callable[[Encoded], list[Prediction]]
    ) -> Future[list[Prediction]]:
        return self._submit(_Job(images, answer))

    def close(self) -> None:
        """Finishes what is queued."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join()

    def _submit(self, job: _Job) -> Future[Any]:
        with self._changed:
            self._jobs.append(job)
            self._changed.notify()
        return job.future

    def _work(self) -> None:
        while taken := self._take():
            jobs = [job for job in taken if job.future.set_running_or_notify_cancel()]
            if jobs and jobs[0].images:
                for job in jobs:
                    waited = time.perf_counter() - job.queued_at
                    self._metrics.stage_seconds.labels("queue").observe(waited)
                self._run_batch(jobs)
            elif jobs:
                self._settle(jobs[0], jobs[0].finish)

    def _take(self) -> list[_Job]:
        """One call, or a run of predictions. Nothing waits for company: batches form under load."""
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._closing)
            if not self._jobs:
                return []
            jobs = [self._jobs.popleft()]
            if jobs[0].images:
                room = _BATCH_LIMITS[self.adapter.encoder.device.type] - len(jobs[0].images)
                while self._jobs and 0 < len(self._jobs[0].images) <= room:
                    jobs.append(self._jobs.popleft())
                    room -= len(jobs[-1].images)
            return jobs

    def _run_batch(self, jobs: Sequence[_Job]) -> None:
        images = [image for job in jobs for image in job.images]
        self._metrics.batch_size.observe(len(images))
        try:
            with self._metrics.stage_seconds.labels("encode").time():
                batch = self.adapter.encoder.encode(images)
        except Exception as error:
            if len(jobs) == 1:
                self._fail(jobs[0], error)
            else:
                # One request must not fail the others.
                for job in jobs:
                    self._run_batch([job])
            return
        self.healthy = True
        start = 0
        for job in jobs:
            part = batch.select(range(start, start + len(job.images)))
            start += len(part)
            with self._metrics.stage_seconds.labels("label").time():
                self._settle(job, partial(job.finish, part))

    def _settle(self, job: _Job, work: Callable[[], Any]) -> None:
        try:
            job.future.set_result(work())
        except AcclimateError as error:
            job.future.set_exception(error)
        except Exception as error:
            self._fail(job, error)

    def _fail(self, job: _Job, error: Exception) -> None:
        if job.images:
            logger.error("A request failed in the models.", exc_info=error)
            # A request can be at fault. Only failing on a blank image too blames the device.
            try:
                self.adapter.warm_up()
            except Exception:
                self.healthy = False
        failure = InferenceError(f"The models failed ({first_line(error)}).")
        failure.__cause__ = error
        job.future.set_exception(failure)
