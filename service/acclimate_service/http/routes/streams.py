"""Inspecting and configuring streams."""

import asyncio
import io
import tempfile
import zipfile
from functools import partial
from pathlib import Path
from typing import Annotated

from fastapi import Query, Response

from acclimate.streams import StreamManager
from acclimate.types import StreamInfo, StreamKey
from acclimate_service.http import schemas
from acclimate_service.http.routes.context import Caller, NoQuery, OneStream, create_router

router = create_router("streams")


@router.get("/streams")
def list_streams(
    query: Annotated[schemas.ListQuery, Query()], caller: Caller
) -> schemas.StreamList:
    found = caller.manager.list_streams(caller.owner, query.search, query.limit, query.order)
    return schemas.StreamList(streams=found)


@router.get("/streams/{name:path}")
def describe_stream(name: str, caller: Caller) -> StreamInfo:
    return caller.manager.describe(caller.key(name))


@router.put("/streams/{name:path}")
async def configure_stream(
    name: str,
    settings: schemas.StreamSettings,  # type: ignore[valid-type]
    _: NoQuery,
    caller: Caller,
) -> StreamInfo:
    """Creates the stream if it is new, and changes the given settings. Keeps the bank."""
    return await caller.pipeline.change(caller.manager.configure, caller.key(name), dict(settings))


@router.delete("/streams/{name:path}", status_code=204)
async def forget_stream(name: str, caller: Caller) -> None:
    await caller.pipeline.change(caller.manager.forget, caller.key(name))


@router.get("/stream")
def describe_stream_by_query(query: OneStream, caller: Caller) -> StreamInfo:
    """As /streams/{name}, and for any name: a client drops `.` and `..` from a path."""
    return describe_stream(query.stream, caller)


@router.put("/stream")
async def configure_existing_stream(
    settings: schemas.StreamSettings,  # type: ignore[valid-type]
    query: OneStream,
    caller: Caller,
) -> StreamInfo:
    """As PUT /streams/{name}, but it never creates a stream."""
    configure = partial(caller.manager.configure, create=False)
    return await caller.pipeline.change(configure, caller.key(query.stream), dict(settings))


@router.delete("/stream", status_code=204)
async def forget_stream_by_query(query: OneStream, caller: Caller) -> None:
    await forget_stream(query.stream, caller)


@router.get("/settings")
async def read_settings(caller: Caller) -> schemas.Settings:
    """What holds for every stream that has no such setting of its own."""
    shadow = caller.manager.read_shadow(caller.owner)
    return schemas.Settings(shadow=shadow, thumbnails=caller.manager.options.thumbnails)


@router.put("/settings")
async def change_settings(
    settings: schemas.NewSettings, _: NoQuery, caller: Caller
) -> schemas.Settings:
    """Goes live, or back into shadow mode. Keeps every bank."""
    await asyncio.to_thread(caller.manager.set_shadow, caller.owner, settings.shadow)
    return await read_settings(caller)


@router.get("/history")
async def read_history(query: OneStream, caller: Caller) -> schemas.History:
    """The stream's signals over time, oldest first."""
    history = await caller.pipeline.read(caller.manager.history, caller.key(query.stream))
    return schemas.History(stream=query.stream, history=history)


@router.get("/map")
async def draw_map(query: OneStream, caller: Caller) -> schemas.Map:
    """The newest images of the bank on a plane, with similar ones close together."""
    points = await caller.pipeline.read_slowly(caller.manager.map, caller.key(query.stream))
    return schemas.Map(stream=query.stream, points=points)


@router.get(
    "/export", response_class=Response, responses={200: {"content": {"application/zip": {}}}}
)
async def export_model(query: OneStream, caller: Caller) -> Response:
    """The weights of the stream's learner, as the zipped files of a timm folder."""
    zipped = await caller.pipeline.change(
        partial(_zip_model, caller.manager), caller.key(query.stream)
    )
    headers = {"Content-Disposition": 'attachment; filename="adapted.zip"'}
    return Response(zipped, media_type="application/zip", headers=headers)


def _zip_model(manager: StreamManager, key: StreamKey) -> bytes:
    with tempfile.TemporaryDirectory() as temporary, io.BytesIO() as zipped:
        manager.export(key, folder := Path(temporary, "model"))
        with zipfile.ZipFile(zipped, "w") as archive:
            for path in sorted(folder.iterdir()):
                archive.write(path, path.name)
        return zipped.getvalue()
