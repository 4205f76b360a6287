"""Builds the whole service from its settings, for whichever server will carry it."""

import contextlib
import gc
from collections.abc import Iterator
from dataclasses import dataclass

from fastapi import FastAPI

from acclimate import Adapter
from acclimate_service.app import create_app
from acclimate_service.http.access import Access
from acclimate_service.serving.pipeline import Pipeline
from acclimate_service.settings import Settings
from acclimate_service.storage.keeping import keep_streams
from acclimate_service.storage.writer import Keeper


@dataclass(frozen=True)
class Service:
    app: FastAPI
    pipeline: Pipeline
    keeper: Keeper | None


@contextlib.contextmanager
def assemble(settings: Settings, access: Access) -> Iterator[Service]:
    """On leaving, it finishes what is queued and stores every stream."""
    adapter = Adapter(**settings.adapter_options)
    server, limits = settings.server, settings.limits
    with keep_streams(adapter, server.state) as keeper:
        pipeline = Pipeline(adapter, max_queue=limits.max_queue, stream_series=server.stream_series)
        with contextlib.closing(pipeline):
            if keeper:
                pipeline.metrics.watch_store(keeper)
            app = create_app(pipeline, access, limits)
            # What is loaded stays, and a collection that walked it would stall every request.
            gc.freeze()
            yield Service(app, pipeline, keeper)
