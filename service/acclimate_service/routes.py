"""The HTTP routes."""

from functools import partial
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from fastapi.responses import RedirectResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from acclimate import BadImagesError, StreamInfo
from acclimate.options import check_stream_name
from acclimate_service import schemas
from acclimate_service.pipeline import Pipeline
from acclimate_service.replies import refuse_images
from acclimate_service.uploads import REQUEST_BODY, read_uploads


async def _find_pipeline(request: Request) -> Pipeline:
    pipeline: Pipeline = request.app.state.pipeline
    return pipeline


PipelineOfApp = Annotated[Pipeline, Depends(_find_pipeline)]

# The bearer scheme only gives the docs their Authorize button; `access` does the checking.
api = APIRouter(
    dependencies=[Depends(HTTPBearer(auto_error=False))],
    responses={"4XX": {"model": schemas.Problem}},
)
monitoring = APIRouter(tags=["monitoring"])


@api.post(
    "/predict",
    tags=["predict"],
    response_model=schemas.PredictReply,
    response_model_exclude_none=True,
    openapi_extra={"requestBody": REQUEST_BODY},
)
async def predict(
    request: Request, query: Annotated[schemas.PredictQuery, Query()], pipeline: PipelineOfApp
) -> schemas.PredictReply | Response:
    """Classifies a batch, and adapts the stream to it. A bad image fails the whole request."""
    check_stream_name(query.stream)
    pipeline.check_room(1)
    uploads = await read_uploads(request)
    try:
        predictions = await pipeline.predict(
            [upload.content for upload in uploads],
            stream=query.stream,
            top_k=query.top_k,
            explain=query.explain,
        )
    except BadImagesError as error:
        return refuse_images(error, uploads)
    return schemas.PredictReply(stream=query.stream, predictions=predictions)


@api.post("/feedback", tags=["feedback"])
async def take_feedback(
    feedback: schemas.Feedback,
    query: Annotated[schemas.StreamQuery, Query()],
    pipeline: PipelineOfApp,
) -> StreamInfo:
    """Pins true labels to images in the stream's bank: all of them, or none."""
    labels = {each.id: each.label for each in feedback.labels}
    return await pipeline.call(partial(pipeline.adapter.feedback, labels, stream=query.stream))


@api.get("/feedback/suggestions", tags=["feedback"])
async def suggest_images(
    query: Annotated[schemas.SuggestionsQuery, Query()], pipeline: PipelineOfApp
) -> schemas.Suggestions:
    """The images that are most worth labelling."""
    ids = await pipeline.call(partial(pipeline.adapter.suggest, query.count, stream=query.stream))
    return schemas.Suggestions(stream=query.stream, ids=ids)


@api.get("/model", tags=["predict"])
async def describe_model(pipeline: PipelineOfApp) -> schemas.ModelInfo:
    adapter, encoder = pipeline.adapter, pipeline.adapter.encoder
    return schemas.ModelInfo(
        model=Path(encoder.source.name).name,
        generic=[Path(generic.name).name for generic in encoder.generics],
        method=adapter.method,
        device=str(encoder.device),
        precision=encoder.precision,
        labels=adapter.labels.names,
        aliases=adapter.labels.aliases,
    )


@api.get("/streams", tags=["streams"])
async def list_streams(pipeline: PipelineOfApp) -> schemas.StreamList:
    return schemas.StreamList(streams=pipeline.adapter.streams())


@api.get("/streams/{name:path}", tags=["streams"])
async def describe_stream(name: str, pipeline: PipelineOfApp) -> StreamInfo:
    return pipeline.adapter.describe(name)


@api.put("/streams/{name:path}", tags=["streams"])
async def configure_stream(
    name: str,
    settings: schemas.StreamSettings,
    _: Annotated[schemas.NoQuery, Query()],
    pipeline: PipelineOfApp,
) -> StreamInfo:
    """Creates the stream if it is new, and changes the given settings. Keeps the bank."""
    return await pipeline.call(partial(pipeline.adapter.configure, name, method=settings.method))


@api.delete("/streams/{name:path}", tags=["streams"], status_code=204)
async def forget_stream(name: str, pipeline: PipelineOfApp) -> None:
    await pipeline.call(partial(pipeline.adapter.forget, name))


@monitoring.get("/health/live", name="live")
@monitoring.get("/health/ready", name="ready")
async def check_health(pipeline: PipelineOfApp) -> schemas.Health:
    """The port opens once the models are warm. 503 means that they no longer run."""
    if not pipeline.healthy:
        raise HTTPException(503, "The models fail on every input: restart the server.")
    return schemas.Health(status="ok")


@monitoring.get("/metrics", response_class=Response)
async def read_metrics(pipeline: PipelineOfApp) -> Response:
    return Response(generate_latest(pipeline.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@monitoring.get("/", include_in_schema=False)
async def open_docs() -> Response:
    return RedirectResponse("docs")
