"""Prometheus metrics of the whole server. No label here takes its value from a client."""

import threading
from collections.abc import Sequence
from http import HTTPMethod

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

from acclimate import Adapter, Prediction
from acclimate.learners.guard import REASONS
from acclimate_service.storage.writer import Keeper
from acclimate_service.telemetry.stream_metrics import StreamSeries

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_IMAGES = tuple(2**power for power in range(10))


class Metrics:
    def __init__(self, adapter: Adapter, stream_series: int) -> None:
        self._adapter = adapter
        self._stream_series = stream_series
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"acclimate_{name}", meaning, labels, registry=registry)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(f"acclimate_{name}", meaning, registry=registry)

        def histogram(name: str, meaning: str, buckets: Sequence[float], *labels: str) -> Histogram:
            return Histogram(
                f"acclimate_{name}", meaning, labels, registry=registry, buckets=buckets
            )

        self._requests = counter("requests", "Requests answered.", "method", "route", "status")
        self._errors = counter("errors", "Requests answered with 4xx or 5xx.", "route", "status")
        self._request_seconds = histogram("request_seconds", "Time to answer.", _SECONDS, "route")
        self.stage_seconds = histogram("stage_seconds", "Time in each stage.", _SECONDS, "stage")
        self.batch_size = histogram("batch_size", "Images encoded together.", _IMAGES)
        self.queue_depth = gauge("queue_depth", "Images admitted and not yet answered.")
        gauge("streams", "Streams in memory.").set_function(lambda: len(adapter.registry.streams))
        gauge("bank_size", "Rows in all banks in memory.").set_function(
            lambda: sum(len(each.bank) for each in list(adapter.registry.streams.values()))
        )
        gauge("stream_bytes", "Memory that streams hold.").set_function(
            lambda: adapter.registry.bytes_held
        )
        self.ready = gauge("ready", "0 once the models fail on every input.")
        self.drift_changes = counter("drift_changes", "Change points in all streams.")
        self._store_failing = gauge("store_failing", "1 while the store cannot be written.")
        self._unsaved = gauge("unsaved_streams", "Streams with changes that are not stored.")
        self._steps = counter("learner_steps", "Steps of all learners.")
        self._rollbacks = counter("rollbacks", "Steps that were undone.", "reason")
        for reason in REASONS:
            self._rollbacks.labels(reason)
        self._images = counter("images", "Images answered.")
        self._changed = counter("changed_answers", "Answers that differ from the source's.")
        self._changed_ratio = gauge("changed_ratio", "Share of changed answers since the start.")
        self._image_count = self._changed_count = 0
        self._counting = threading.Lock()

    def render(self, owner: str | None) -> bytes:
        """With the series of the owner's streams, if there is an owner."""
        text = generate_latest(self.registry)
        if owner is not None:
            text += generate_latest(StreamSeries(self._adapter, owner, self._stream_series))
        return text

    def count_answers(self, predictions: Sequence[Prediction]) -> None:
        changed = sum(prediction.changed for prediction in predictions)
        self._images.inc(len(predictions))
        self._changed.inc(changed)
        with self._counting:
            self._image_count += len(predictions)
            self._changed_count += changed
            self._changed_ratio.set(self._changed_count / self._image_count)

    def count_request(self, method: str, route: str, status: int, seconds: float) -> None:
        known = method if method in HTTPMethod.__members__ else "other"
        self._requests.labels(known, route, status).inc()
        self._request_seconds.labels(route).observe(seconds)
        if status >= 400:
            self._errors.labels(route, status).inc()

    def watch_store(self, keeper: Keeper) -> None:
        self._store_failing.set_function(lambda: keeper.is_failing)
        self._unsaved.set_function(keeper.count_unsaved)

    def count_step(self, harm: str | None) -> None:
        self._steps.inc()
        if harm:
            self._rollbacks.labels(harm).inc()
