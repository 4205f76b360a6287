"""Prometheus metrics. No label takes its value from a client, so the series stay bounded."""

import time
from collections.abc import Sequence
from http import HTTPMethod

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from acclimate import Prediction

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_IMAGES = tuple(2**power for power in range(10))


class Metrics:
    def __init__(self) -> None:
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

        self.requests = counter("requests", "Requests answered.", "method", "route", "status")
        self.errors = counter("errors", "Requests answered with 4xx or 5xx.", "route", "status")
        self.request_seconds = histogram("request_seconds", "Time to answer.", _SECONDS, "route")
        self.stage_seconds = histogram("stage_seconds", "Time in each stage.", _SECONDS, "stage")
        self.batch_size = histogram("batch_size", "Images encoded together.", _IMAGES)
        self.queue_depth = gauge("queue_depth", "Images admitted and not yet answered.")
        self.streams = gauge("streams", "Streams in memory.")
        self.bank_size = gauge("bank_size", "Rows in all banks together.")
        self._images = counter("images", "Images answered.")
        self._changed = counter("changed_answers", "Answers that differ from the source's.")
        self._changed_ratio = gauge("changed_ratio", "Share of changed answers since the start.")
        self._image_count = self._changed_count = 0

    def count_answers(self, predictions: Sequence[Prediction]) -> None:
        changed = sum(prediction.changed for prediction in predictions)
        self._images.inc(len(predictions))
        self._changed.inc(changed)
        self._image_count += len(predictions)
        self._changed_count += changed
        self._changed_ratio.set(self._changed_count / self._image_count)


class CountRequests:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, status = time.perf_counter(), 500

        async def send_noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            return await self._app(scope, receive, send_noting_status)
        finally:
            route = getattr(scope.get("route"), "path_format", "other")
            method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
            self._metrics.requests.labels(method, route, status).inc()
            self._metrics.request_seconds.labels(route).observe(time.perf_counter() - started)
            if status >= 400:
                self._metrics.errors.labels(route, status).inc()
