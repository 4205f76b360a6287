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
    """Of the owner's streams in memory, those with harm or the most images: a steady set."""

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
        status = gauge("status", "1, with the stream's status and why.", "status", "reason")
        from_reference = gauge("reference_drift", "Distance of recent images from the reference.")
        differs = gauge("differs", "1, with what differs from the reference.", "kind")
        unfamiliar = gauge("unfamiliar_ratio", "Share of recent images that look like no class.")
        gain = gauge("gain", "The measured gain in accuracy, and its 95% interval.", "bound")
        recall = gauge("measured_recall", "Of the classes that lost most.", "answers", "class")
        drift = gauge("drift", "Distance of recent images from the stream's first ones.")
        shadow = gauge("shadow", "1 in shadow mode.")
        changed = gauge("changed_ratio", "Share of recent answers that adaptation changed.")
        repeated = gauge("repeated_ratio", "Share of the latest images that are repeats.")
        skipped = gauge("skipped_ratio", "Share of recent images that skipped the extractor.")
        estimated = gauge("estimated_accuracy", "Without labels, from 0 to 1.", "answers")
        error = gauge("estimate_error", "Holds the truth nine times in ten.", "answers")
        measured = gauge("measured_accuracy", "On the labels given as feedback.", "answers")
        mix = gauge("class_ratio", "Share of the commonest classes.", "answers", "class")
        turns = gauge("change_ratio", "Share of the commonest changes.", "source", "adapted")

        for info in self._choose_streams():
            name, audited = info.name, info.measured_accuracy
            status.add_metric([name, info.status or "", info.reason or ""], 1)
            if not (signals := info.signals):
                continue
            if signals.drift.kind and signals.drift.from_reference is not None:
                from_reference.add_metric([name], signals.drift.from_reference)
                differs.add_metric([name, signals.drift.kind], 1)
            unfamiliar.add_metric([name], signals.unfamiliar_share)
            for bound in ("value", "low", "high") if audited and audited.gain else ():
                gain.add_metric([name, bound], getattr(audited and audited.gain, bound))
            losers = audited.classes[:_CLASSES_SHOWN] if audited else []
            changes.add_metric([name], signals.drift.changes)
            drift.add_metric([name], signals.drift.distance)
            shadow.add_metric([name], info.shadow)
            changed.add_metric([name], signals.changed_share)
            repeated.add_metric([name], signals.repeated_share)
            skipped.add_metric([name], signals.skipped_share)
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
                if audited:
                    measured.add_metric([name, answers], getattr(audited, answers))
                for label, loser in {each.label: each for each in reversed(losers)}.items():
                    recall.add_metric([name, answers, label], getattr(loser, answers))
        yield from (changes, *gauges)

    def _choose_streams(self) -> list[StreamInfo]:
        streams = [
            stream
            for key, stream in list(self._manager.pool.streams.items())
            if key.owner == self._owner and (stream.images >= _FEWEST_IMAGES or stream.harm)
        ]
        busiest = heapq.nlargest(
            self._most_streams, streams, key=lambda stream: (bool(stream.harm), stream.images)
        )
        return [self._manager.resolve(self._owner, stream.describe()) for stream in busiest]
