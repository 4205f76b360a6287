"""Probes and metrics. They need no key, and never wait for the models or the store."""

from fastapi import APIRouter, HTTPException, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from acclimate_service.http import schemas
from acclimate_service.http.routes.context import PipelineOfApp

router = APIRouter(tags=["monitoring"])


@router.get("/health/live", name="live")
@router.get("/health/ready", name="ready")
async def check_health(pipeline: PipelineOfApp) -> schemas.Health:
    """The port opens once the models are warm. 503 means that they no longer run."""
    if not pipeline.health.is_healthy:
        raise HTTPException(503, "The models fail on every input: restart the server.")
    return schemas.Health(status="ok")


@router.get("/metrics", response_class=Response)
async def read_metrics(request: Request, pipeline: PipelineOfApp) -> Response:
    """Series that name a stream are only for a caller who may see that stream."""
    text = pipeline.metrics.render(request.scope.get("owner"))
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)
