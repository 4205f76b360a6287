"""What a stream's images, and the reference's, look like."""

import asyncio
from typing import Annotated

from fastapi import HTTPException, Query, Request, Response

from acclimate_service.http import paths, schemas
from acclimate_service.http.routes.context import Caller, NoQuery, OneStream, create_router
from acclimate_service.http.uploads import read_body

router = create_router("pictures")
_PRIVATE = {"Cache-Control": "no-store"}
_ANY_FILE = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}


@router.get("/images")
async def list_images(
    query: Annotated[schemas.ImagesQuery, Query()], caller: Caller
) -> schemas.ImageList:
    """The stream's latest images, newest first."""
    key, list_latest = caller.key(query.stream), caller.manager.list_images
    images = await caller.pipeline.read(list_latest, key, query.count, query.unfamiliar)
    return schemas.ImageList(stream=query.stream, images=images)


@router.get("/reference")
async def list_reference_images(_: NoQuery, caller: Caller) -> schemas.ReferenceImages:
    """A few of them, if the server was started with --reference and --thumbnails."""
    labels = caller.manager.factory.reference_thumbnails.labels
    return schemas.ReferenceImages(
        images=[schemas.ReferenceImage(id=id_, label=label) for id_, label in labels.items()]
    )


@router.get(
    "/thumbnails/{id}", response_class=Response, responses={200: {"content": {"image/jpeg": {}}}}
)
async def read_thumbnail(id: str, query: OneStream, caller: Caller) -> Response:
    """Only on a server that was started with --thumbnails."""
    if not (jpeg := caller.manager.find_thumbnail(caller.key(query.stream), id)):
        raise HTTPException(404, "The server has no thumbnail of this image.")
    return Response(jpeg, media_type="image/jpeg", headers=_PRIVATE)


@router.post(
    paths.PREVIEW,
    response_class=Response,
    responses={200: {"content": {"image/png": {}}}},
    openapi_extra={"requestBody": {"required": True, "content": _ANY_FILE}},
)
async def preview_image(request: Request, _: NoQuery, caller: Caller) -> Response:
    """Turns any image that /predict takes into a small PNG, as it is decoded. Nothing is kept."""
    encoder, content = caller.manager.encoder, bytes(await read_body(request))
    png = await asyncio.wrap_future(encoder.decoders.submit(encoder.preview, content))
    return Response(png, media_type="image/png", headers=_PRIVATE)
