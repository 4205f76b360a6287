"""Inspecting and configuring streams."""

import asyncio
import io
import tempfile
import zipfile
from functools import partial
from pathlib import Path
from typing import Annotated

from fastapi import HTTPException, Query, Response

from acclimate import Adapter, StreamInfo
from acclimate_service.http import schemas
from acclimate_service.http.routes.context import Caller, NoQuery, OneStream, create_router

router = create_router("streams")


@router.get("/streams")
def list_streams(
    query: Annotated[schemas.ListQuery, Query()], caller: Caller
) -> schemas.StreamList:
    """In the order of their names."""
    return schemas.StreamList(streams=caller.adapter.streams(query.search, query.limit))


@router.get("/streams/{name:path}")
def describe_stream(name: str, caller: Caller) -> StreamInfo:
    return caller.adapter.describe(name)


@router.put("/streams/{name:path}")
async def configure_stream(
    name: str, settings: schemas.StreamSettings, _: NoQuery, caller: Caller
) -> StreamInfo:
    """Creates the stream if it is new, and changes the given settings. Keeps the bank."""
    return await caller.in_turn(name, caller.adapter.configure, **settings.model_dump())


@router.delete("/streams/{name:path}", status_code=204)
async def forget_stream(name: str, caller: Caller) -> None:
    await caller.in_turn(name, caller.adapter.forget)


@router.get("/settings")
async def read_settings(caller: Caller) -> schemas.Settings:
    """What holds for every stream that has no such setting of its own."""
    adapter = caller.adapter
    return schemas.Settings(shadow=adapter.shadow, thumbnails=adapter.keeps_thumbnails)


@router.put("/settings")
async def change_settings(
    settings: schemas.NewSettings, _: NoQuery, caller: Caller
) -> schemas.Settings:
    """Goes live, or back into shadow mode. Keeps every bank."""
    await asyncio.to_thread(caller.adapter.set_shadow, settings.shadow)
    return await read_settings(caller)


@router.get("/history")
async def read_history(query: OneStream, caller: Caller) -> schemas.History:
    """The stream's signals over time, oldest first."""
    history = await caller.look(query.stream, caller.adapter.history)
    return schemas.History(stream=query.stream, history=history)


@router.get("/map")
async def draw_map(query: OneStream, caller: Caller) -> schemas.Map:
    """The newest images of the bank on a plane, with similar ones close together."""
    points = await caller.pipeline.call_aside(partial(caller.adapter.map, query.stream))
    return schemas.Map(stream=query.stream, points=points)


@router.get(
    "/thumbnails/{id}", response_class=Response, responses={200: {"content": {"image/jpeg": {}}}}
)
async def read_thumbnail(id: str, query: OneStream, caller: Caller) -> Response:
    """Only on a server that was started with --thumbnails."""
    if not (jpeg := caller.adapter.find_thumbnail(id, stream=query.stream)):
        raise HTTPException(404, "The server has no thumbnail of this image.")
    return Response(jpeg, media_type="image/jpeg", headers={"Cache-Control": "no-store"})


@router.get(
    "/export", response_class=Response, responses={200: {"content": {"application/zip": {}}}}
)
async def export_model(query: OneStream, caller: Caller) -> Response:
    """The weights of the stream's learner, as the zipped files of a timm folder."""
    zipped = await caller.in_turn(query.stream, _zip_model, caller.adapter)
    headers = {"Content-Disposition": 'attachment; filename="adapted.zip"'}
    return Response(zipped, media_type="application/zip", headers=headers)


def _zip_model(adapter: Adapter, stream: str) -> bytes:
    with tempfile.TemporaryDirectory() as temporary, io.BytesIO() as zipped:
        adapter.export(folder := Path(temporary, "model"), stream=stream)
        with zipfile.ZipFile(zipped, "w") as archive:
            for path in sorted(folder.iterdir()):
                archive.write(path, path.name)
        return zipped.getvalue()
