"""Streams and their manager. Beside the public names, the service uses only what is named here."""

from acclimate.classifiers.reference_files import find_reference
from acclimate.engines.cores import start_light_workers
from acclimate.engines.encoder import Encoded, Metadata
from acclimate.engines.runner import PreparedImage, check_prepared
from acclimate.imaging import ImageInput, count_pixels
from acclimate.learners.guard import ROLLBACK_REASONS
from acclimate.streams.factory import StreamFactory
from acclimate.streams.journal import FORMAT, Journal
from acclimate.streams.manager import Outcome, StreamManager
from acclimate.streams.migration import carry_over, read_labels
from acclimate.streams.pool import StreamPool
from acclimate.streams.shortcut import Router
from acclimate.streams.stream import Stream

__all__ = [
    "FORMAT",
    "ROLLBACK_REASONS",
    "Encoded",
    "ImageInput",
    "Journal",
    "Metadata",
    "Outcome",
    "PreparedImage",
    "Router",
    "Stream",
    "StreamFactory",
    "StreamManager",
    "StreamPool",
    "carry_over",
    "check_prepared",
    "count_pixels",
    "find_reference",
    "read_labels",
    "start_light_workers",
]
