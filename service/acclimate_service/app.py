"""Assembles the ASGI application around a pipeline."""

from importlib.metadata import version

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline

from acclimate_service import routes
from acclimate_service.access import DOCS_ASSETS, CheckAccess
from acclimate_service.body_limit import LimitBody
from acclimate_service.metrics import CountRequests
from acclimate_service.pipeline import Pipeline
from acclimate_service.replies import install_error_handlers


def create_app(
    pipeline: Pipeline, *, api_key: str | None = None, loopback_only: bool = True
) -> FastAPI:
    # The docs page loads nothing from another host.
    app = FastAPIOffline(
        title="acclimate",
        summary="Keeps an image classifier accurate when its inputs drift.",
        version=version("acclimate"),
        redoc_url=None,
        static_url=DOCS_ASSETS,
        swagger_ui_parameters={"tryItOutEnabled": True, "validatorUrl": None},
    )
    app.state.pipeline = pipeline
    app.include_router(routes.api)
    app.include_router(routes.monitoring)
    install_error_handlers(app)
    app.add_middleware(LimitBody)
    app.add_middleware(CheckAccess, api_key=api_key, loopback_only=loopback_only)
    app.add_middleware(CountRequests, metrics=pipeline.metrics)
    return app
