"""Each stream's signals as Prometheus series, for a bounded number of streams."""

import heapq
from collections.abc import Iterator

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from acclimate import StreamInfo
from acclimate.streams import StreamManager

_CLASSES_SHOWN, _CHANGES_SHOWN = 5, 3
# Passing names, such as a typo's, get no series.
_FEWEST_IMAGES = 32


class StreamSeries:
    """Of the owner's streams in memory, those with the most images: a set that seldom changes."""

    def __init__(self, manager: StreamManager, owner: str, most_streams: int) -> None:
        self._manager = manager
        self._owner = owner
        self._most_streams = most_streams

    def collect(self) -> Iterator[Metric]:
        gauges = []

        def gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
            family = GaugeMetricFamily(
                f"acclimate_stream_{name}", meaning, labels=["stream", *labels]
            )
            gauges.append(family)
            return family

        changes = CounterMetricFamily(
            "acclimate_stream_drift_changes", "Change points.", labels=["stream"]
        )
        drift = gauge("drift", "Distance of recent images from the stream's first ones.")
        shadow = gauge("shadow", "1 in shadow mode.")
        changed = gauge("changed_ratio", "Share of recent answers that adaptation changed.")
        repeated = gauge("repeated_ratio", "Share of the latest images that are repeats.")
        estimated = gauge("estimated_accuracy", "Without labels, from 0 to 1.", "answers")
        error = gauge("estimate_error", "The estimate's mean error on the benchmark.", "answers")
        measured = gauge("measured_accuracy", "On the labels given as feedback.", "answers")
        mix = gauge("class_ratio", "Share of the commonest classes.", "answers", "class")
        turns = gauge("change_ratio", "Share of the commonest changes.", "source", "adapted")

        for info in self._choose_streams():
            if not (signals := info.signals):
                continue
            name = info.name
            changes.add_metric([name], signals.drift.changes)
            drift.add_metric([name], signals.drift.distance)
            shadow.add_metric([name], info.shadow)
            changed.add_metric([name], signals.changed_share)
            repeated.add_metric([name], signals.repeated_share)
            # Two classes can have one name, and two series cannot.
            for pair, share in {
                (each.source, each.adapted): each.share
                for each in reversed(signals.commonest_changes[:_CHANGES_SHOWN])
            }.items():
                turns.add_metric([name, *pair], share)
            classes = {each.label: each for each in reversed(signals.class_mix[:_CLASSES_SHOWN])}
            for answers in ("source", "adapted"):
                for label, each in classes.items():
                    mix.add_metric([name, answers, label], getattr(each, answers))
                if estimate := getattr(signals.estimated_accuracy, answers, None):
                    estimated.add_metric([name, answers], estimate.accuracy)
                    error.add_metric([name, answers], estimate.error)
                if info.measured_accuracy:
                    measured.add_metric([name, answers], getattr(info.measured_accuracy, answers))
        yield from (changes, *gauges)

    def _choose_streams(self) -> list[StreamInfo]:
        streams = [
            stream
            for key, stream in list(self._manager.pool.streams.items())
            if key.owner == self._owner and stream.images >= _FEWEST_IMAGES
        ]
        busiest = heapq.nlargest(self._most_streams, streams, key=lambda stream: stream.images)
        return [self._manager.resolve(self._owner, stream.describe()) for stream in busiest]
