"""Assembles the ASGI application around a pipeline."""

from collections.abc import Mapping
from importlib.metadata import version

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline

from acclimate_service import routes
from acclimate_service.access import DOCS_ASSETS, CheckAccess
from acclimate_service.body_limit import LimitBody
from acclimate_service.limits import Limits
from acclimate_service.logs import LogRequests
from acclimate_service.pipeline import Pipeline
from acclimate_service.replies import install_error_handlers


def create_app(
    pipeline: Pipeline, *, owners: Mapping[str, str], loopback_only: bool, limits: Limits
) -> FastAPI:
    """`owners` maps each API key to the name of the streams' owner; with none, access is open."""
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
    app.add_middleware(LimitBody, allowed=limits)
    app.add_middleware(CheckAccess, owners=owners, loopback_only=loopback_only)
    app.add_middleware(LogRequests)
    return app
