"""Builds the whole service from its settings, for whichever server will carry it."""

import contextlib
import gc
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline
from starlette.staticfiles import StaticFiles

from acclimate.streams import StreamFactory, StreamManager, StreamPool
from acclimate_service.http import paths
from acclimate_service.http.access import Access, CheckAccess
from acclimate_service.http.body_limit import LimitBody
from acclimate_service.http.open_inference import routes as open_inference
from acclimate_service.http.refusals import install_error_handlers
from acclimate_service.http.request_log import LogRequests
from acclimate_service.http.routes import monitoring, page, pictures, predict, streams
from acclimate_service.serving.pipeline import Pipeline
from acclimate_service.settings import Settings
from acclimate_service.storage.opening import open_pool
from acclimate_service.storage.pool import DurablePool


@dataclass(frozen=True)
class Service:
    app: FastAPI
    pipeline: Pipeline
    pool: DurablePool | None


@contextlib.contextmanager
def assemble(settings: Settings, access: Access) -> Iterator[Service]:
    """On leaving, it finishes what is queued and stores every stream."""
    factory, durable = StreamFactory(settings), None
    with contextlib.ExitStack() as stack:
        if settings.state != "none":
            durable = stack.enter_context(open_pool(factory, settings, access.names))
        manager = StreamManager(durable or StreamPool(factory, access.names))
        pipeline = stack.enter_context(contextlib.closing(Pipeline(manager, settings)))
        app = create_app(pipeline, access, settings)
        # What is loaded stays, and a collection that walked it would stall every request.
        gc.freeze()
        # Or extensions report, at the exit, what was frozen as leaked.
        stack.callback(gc.unfreeze)
        yield Service(app, pipeline, durable)


def create_app(pipeline: Pipeline, access: Access, settings: Settings) -> FastAPI:
    # The docs page loads nothing from another host.
    app = FastAPIOffline(
        title="acclimate",
        summary="Keeps an image classifier accurate when its inputs drift.",
        version=version("acclimate"),
        docs_url=None,
        redoc_url=None,
        static_url=paths.DOCS_ASSETS,
    )
    app.state.pipeline = pipeline
    for group in (predict, streams, pictures, open_inference, monitoring, page):
        app.include_router(group.router)
    app.mount(paths.PAGE_ASSETS, StaticFiles(directory=page.FILES))
    install_error_handlers(app)
    app.add_middleware(LimitBody, limits=settings, owners=access.names)
    app.add_middleware(CheckAccess, access=access)
    app.add_middleware(LogRequests, metrics=pipeline.metrics)
    return app
