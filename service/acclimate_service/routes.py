"""The HTTP routes."""

import asyncio
import io
import tempfile
import zipfile
from collections.abc import Coroutine
from functools import partial
from pathlib import Path
from typing import Annotated, TypeVar

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from fastapi.responses import RedirectResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.requests import ClientDisconnect

from acclimate import Adapter, BadImagesError, StreamInfo
from acclimate.options import check_stream_name
from acclimate_service import schemas
from acclimate_service.pipeline import Pipeline
from acclimate_service.replies import refuse_images
from acclimate_service.uploads import REQUEST_BODY, read_uploads


async def _find_pipeline(request: Request) -> Pipeline:
    pipeline: Pipeline = request.app.state.pipeline
    return pipeline


async def _find_adapter(request: Request) -> Adapter:
    return (await _find_pipeline(request)).adapter.for_owner(request.scope["owner"])


T = TypeVar("T")
PipelineOfApp = Annotated[Pipeline, Depends(_find_pipeline)]
AdapterOfCaller = Annotated[Adapter, Depends(_find_adapter)]

# The bearer scheme only gives the docs their Authorize button; `access` does the checking.
api = APIRouter(
    dependencies=[Depends(HTTPBearer(auto_error=False))],
    responses={"4XX": {"model": schemas.Problem}, "503": {"model": schemas.Problem}},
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
    request: Request,
    query: Annotated[schemas.PredictQuery, Query()],
    pipeline: PipelineOfApp,
    adapter: AdapterOfCaller,
) -> schemas.PredictReply | Response:
    """Classifies a batch, and adapts the stream to it. A bad image fails the whole request."""
    key = adapter.key(check_stream_name(query.stream))
    pipeline.check_room(key, 1)
    uploads = await read_uploads(request)
    answering = pipeline.predict(
        [upload.content for upload in uploads],
        stream=key.name,
        owner=key.owner,
        top_k=query.top_k,
        explain=query.explain,
    )
    try:
        predictions = await _while_connected(request, answering)
    except BadImagesError as error:
        return refuse_images(error, uploads)
    return schemas.PredictReply(stream=query.stream, predictions=predictions)


async def _while_connected(request: Request, work: Coroutine[None, None, T]) -> T:
    """Drops the work if its client leaves. The body must have been read."""
    working, leaving = asyncio.create_task(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


@api.post("/feedback", tags=["feedback"])
async def take_feedback(
    feedback: schemas.Feedback,
    query: Annotated[schemas.StreamQuery, Query()],
    pipeline: PipelineOfApp,
    adapter: AdapterOfCaller,
) -> StreamInfo:
    """Pins true labels to images in the stream's bank: all of them, or none."""
    labels = {each.id: each.label for each in feedback.labels}
    pin = partial(adapter.feedback, labels, stream=query.stream)
    return await pipeline.call(adapter.key(query.stream), pin)


@api.get("/feedback/suggestions", tags=["feedback"])
async def suggest_images(
    query: Annotated[schemas.SuggestionsQuery, Query()],
    pipeline: PipelineOfApp,
    adapter: AdapterOfCaller,
) -> schemas.Suggestions:
    """The images that are most worth labelling."""
    suggest = partial(adapter.suggest, query.count, stream=query.stream)
    ids = await pipeline.call(adapter.key(query.stream), suggest)
    return schemas.Suggestions(stream=query.stream, ids=ids)


@api.get("/model", tags=["predict"])
async def describe_model(adapter: AdapterOfCaller) -> schemas.ModelInfo:
    encoder = adapter.encoder
    return schemas.ModelInfo(
        model=Path(encoder.source.name).name,
        generic=[Path(generic.name).name for generic in encoder.generics],
        method=adapter.method,
        learner=adapter.learning.learner,
        device=str(encoder.device),
        precision=encoder.engines[0].precision,
        engines=list(map(str, encoder.engines)),
        labels=adapter.labels.names,
        aliases=adapter.labels.aliases,
    )


@api.get("/streams", tags=["streams"])
def list_streams(adapter: AdapterOfCaller) -> schemas.StreamList:
    return schemas.StreamList(streams=adapter.streams())


@api.get("/streams/{name:path}", tags=["streams"])
def describe_stream(name: str, adapter: AdapterOfCaller) -> StreamInfo:
    return adapter.describe(name)


@api.put("/streams/{name:path}", tags=["streams"])
async def configure_stream(
    name: str,
    settings: schemas.StreamSettings,
    _: Annotated[schemas.NoQuery, Query()],
    pipeline: PipelineOfApp,
    adapter: AdapterOfCaller,
) -> StreamInfo:
    """Creates the stream if it is new, and changes the given settings. Keeps the bank."""
    configure = partial(adapter.configure, name, **settings.model_dump())
    return await pipeline.call(adapter.key(name), configure)


@api.delete("/streams/{name:path}", tags=["streams"], status_code=204)
async def forget_stream(name: str, pipeline: PipelineOfApp, adapter: AdapterOfCaller) -> None:
    await pipeline.call(adapter.key(name), partial(adapter.forget, name))


@api.get(
    "/export",
    tags=["streams"],
    response_class=Response,
    responses={200: {"content": {"application/zip": {}}}},
)
async def export_model(
    query: Annotated[schemas.StreamQuery, Query()],
    pipeline: PipelineOfApp,
    adapter: AdapterOfCaller,
) -> Response:
    """The weights of the stream's learner, as the zipped files of a timm folder."""
    zipped = await pipeline.call(
        adapter.key(query.stream), partial(_zip_model, adapter, query.stream)
    )
    headers = {"Content-Disposition": 'attachment; filename="adapted.zip"'}
    return Response(zipped, media_type="application/zip", headers=headers)


def _zip_model(adapter: Adapter, stream: str) -> bytes:
    with tempfile.TemporaryDirectory() as temporary, io.BytesIO() as zipped:
        adapter.export(folder := Path(temporary, "model"), stream=stream)
        with zipfile.ZipFile(zipped, "w") as archive:
            for path in sorted(folder.iterdir()):
                archive.write(path, path.name)
        return zipped.getvalue()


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
