"""Prometheus metrics of the whole server. No label here takes its value from a client."""

import threading
from collections.abc import Callable, Sequence
from http import HTTPMethod

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

from acclimate.streams import ROLLBACK_REASONS, Outcome, StreamManager
from acclimate_service.storage.pool import DurablePool
from acclimate_service.telemetry.stream_metrics import StreamSeries

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_IMAGES = tuple(2**power for power in range(10))


class Metrics:
    def __init__(
        self,
        manager: StreamManager,
        stream_series: int,
        *,
        count_waiting: Callable[[], int],
        is_ready: Callable[[], bool],
    ) -> None:
        self._manager, pool = manager, manager.pool
        self._stream_series = stream_series
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"acclimate_{name}", meaning, labels, registry=registry)

        def gauge(name: str, meaning: str, read: Callable[[], float]) -> None:
            Gauge(f"acclimate_{name}", meaning, registry=registry).set_function(read)

        def store_gauge(name: str, meaning: str, read: Callable[[DurablePool], float]) -> None:
            gauge(name, meaning, lambda: read(pool) if isinstance(pool, DurablePool) else 0)

        def histogram(name: str, meaning: str, buckets: Sequence[float], *labels: str) -> Histogram:
            return Histogram(
                f"acclimate_{name}", meaning, labels, registry=registry, buckets=buckets
            )

        self._requests = counter("requests", "Requests answered.", "method", "route", "status")
        self._errors = counter("errors", "Requests answered with 4xx or 5xx.", "route", "status")
        self._request_seconds = histogram("request_seconds", "Time to answer.", _SECONDS, "route")
        self.stage_seconds = histogram("stage_seconds", "Time in each stage.", _SECONDS, "stage")
        self.batch_size = histogram("batch_size", "Images encoded together.", _IMAGES)
        gauge("queue_depth", "Images admitted and not yet answered.", count_waiting)
        gauge("streams", "Streams in memory.", lambda: len(pool.streams))
        gauge(
            "bank_size",
            "Rows in all banks in memory.",
            lambda: sum(len(each.bank) for each in list(pool.streams.values())),
        )
        gauge(
            "harmed_streams",
            "Streams in memory that labels have put back to the model's own answers.",
            lambda: sum(bool(each.harm) for each in list(pool.streams.values())),
        )
        gauge("stream_bytes", "Memory that streams hold.", lambda: pool.bytes_held)
        gauge("ready", "0 once the models fail on every input.", is_ready)
        store_gauge("store_failing", "1 while it cannot be written.", lambda p: p.health.is_failing)
        store_gauge(
            "unsaved_streams", "With changes that are not stored.", DurablePool.count_unsaved
        )
        store_gauge("stored_streams", "Streams in the store.", lambda p: p.stored_count)
        store_gauge("store_bytes", "The size of the store.", lambda p: p.stored_bytes)
        self._drift_changes = counter("drift_changes", "Change points in all streams.")
        self._steps = counter("learner_steps", "Steps of all learners.")
        self._rollbacks = counter("rollbacks", "Steps that were undone.", "reason")
        for reason in ROLLBACK_REASONS:
            self._rollbacks.labels(reason)
        self._images = counter("images", "Images answered.")
        self._changed = counter("changed_answers", "Answers that differ from the source's.")
        self._skipped = counter("skipped_images", "Images answered without the extractor.")
        self._totals, self._counting = (0, 0), threading.Lock()
        gauge(
            "changed_ratio",
            "Share of changed answers since the start.",
            lambda: self._totals[1] / max(1, self._totals[0]),
        )

    def render(self, owner: str | None) -> bytes:
        """With the series of the owner's streams, if there is an owner."""
        text = generate_latest(self.registry)
        if owner is not None:
            text += generate_latest(StreamSeries(self._manager, owner, self._stream_series))
        return text

    def count_outcome(self, outcome: Outcome) -> None:
        images, changed = len(outcome.predictions), sum(p.changed for p in outcome.predictions)
        self._images.inc(images)
        self._changed.inc(changed)
        self._skipped.inc(outcome.skipped)
        with self._counting:
            self._totals = self._totals[0] + images, self._totals[1] + changed
        self._drift_changes.inc(outcome.change_points)
        self._steps.inc(len(outcome.steps))
        for harm in filter(None, outcome.steps):
            self._rollbacks.labels(harm).inc()

    def count_request(self, method: str, route: str, status: int, seconds: float) -> None:
        self._request_seconds.labels(route).observe(seconds)
        self.count_replies(method, route, status, 1)

    def count_replies(self, method: str, route: str, status: int, count: int) -> None:
        known = method if method in HTTPMethod.__members__ else "other"
        self._requests.labels(known, route, status).inc(count)
        if status >= 400:
            self._errors.labels(route, status).inc(count)
