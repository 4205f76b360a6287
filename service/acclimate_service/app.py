"""Assembles the ASGI application around a pipeline."""

from importlib.metadata import version

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline
from starlette.staticfiles import StaticFiles

from acclimate_service.http import paths
from acclimate_service.http.access import Access, CheckAccess
from acclimate_service.http.body_limit import LimitBody
from acclimate_service.http.open_inference import routes as open_inference
from acclimate_service.http.refusals import install_error_handlers
from acclimate_service.http.request_log import LogRequests
from acclimate_service.http.routes import monitoring, page, predict, streams
from acclimate_service.limits import Limits
from acclimate_service.serving.pipeline import Pipeline


def create_app(pipeline: Pipeline, access: Access, limits: Limits) -> FastAPI:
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
    for group in (predict, streams, open_inference, monitoring, page):
        app.include_router(group.router)
    app.mount(paths.PAGE_ASSETS, StaticFiles(directory=page.FILES))
    install_error_handlers(app)
    app.add_middleware(LimitBody, allowed=limits)
    app.add_middleware(CheckAccess, access=access)
    app.add_middleware(LogRequests, metrics=pipeline.metrics)
    return app
