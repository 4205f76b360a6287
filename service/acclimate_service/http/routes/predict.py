"""Images in, answers out; and true labels back."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated

from fastapi import Query, Request, Response
from fastapi.responses import JSONResponse

from acclimate import BadImagesError, ModelInfo, StreamInfo
from acclimate.options import NO_FILE_NAMES, check_stream_name
from acclimate_service.errors import BadRequestError
from acclimate_service.http import schemas
from acclimate_service.http.routes.context import Caller, OneStream, create_router, while_connected
from acclimate_service.http.uploads import (
    REQUEST_BODY,
    Upload,
    count_scores,
    parse_body,
    read_json,
    read_uploads,
)

router = create_router("predict")


@router.post(
    "/predict",
    response_model=schemas.PredictReply,
    response_model_exclude_none=True,
    openapi_extra={"requestBody": REQUEST_BODY},
)
async def predict(
    request: Request, query: Annotated[schemas.PredictQuery, Query()], caller: Caller
) -> schemas.PredictReply | Response:
    """Classifies a batch, and adapts the stream to it. A bad image fails the whole request."""
    key = caller.key(check_stream_name(query.stream))
    caller.pipeline.admission.check_room(key, 1)
    scores = count_scores(pipeline := caller.pipeline)
    uploads = await read_uploads(request, scores)
    with pipeline.take_place(key) as place:
        if isinstance(uploads, bytearray):
            uploads = await parse_body(pipeline, uploads, partial(read_json, scores))
        if not (images := [upload.content for upload in uploads.images]):
            raise BadRequestError("The request has no images: try curl -F images=@photo.jpg.")
        options = query.model_dump(exclude={"stream"})
        work = pipeline.predict(images, key, **options, metadata=uploads.metadata, place=place)
        try:
            predictions = await while_connected(request, work)
        except BadImagesError as error:
            return _refuse_images(error, uploads.images)
    return schemas.PredictReply(stream=query.stream, predictions=predictions)


@router.post("/feedback")
async def take_feedback(feedback: schemas.Feedback, query: OneStream, caller: Caller) -> StreamInfo:
    """Gives true labels to the stream's images: all of them, or none."""
    labels = {each.key: each.label for each in feedback.labels}
    return await caller.pipeline.change(caller.manager.feedback, caller.key(query.stream), labels)


@router.get("/feedback")
async def list_labels(query: OneStream, caller: Caller) -> schemas.LabelList:
    """All that were given, in the order in which their images came. It can be posted back."""
    labels = await caller.pipeline.read(caller.manager.list_labels, caller.key(query.stream))
    return schemas.LabelList(labels=labels)


@router.delete("/images/{id:path}", status_code=204)
async def erase_image(id: str, query: OneStream, caller: Caller) -> None:
    """Removes the image with this id or name from the stream and its store, with its label."""
    await caller.pipeline.change(caller.manager.erase, caller.key(query.stream), id)


@router.get("/feedback/suggestions")
async def suggest_images(
    query: Annotated[schemas.SuggestionsQuery, Query()], caller: Caller
) -> schemas.Suggestions:
    """The images whose labels would teach most, or would measure the gain."""
    # An audit's sample is stored.
    call = caller.pipeline.change if query.purpose == "audit" else caller.pipeline.read
    images = await call(
        caller.manager.suggest, caller.key(query.stream), query.count, query.purpose
    )
    return schemas.Suggestions(stream=query.stream, ids=[each.id for each in images], images=images)


@router.get("/model")
async def describe_model(caller: Caller) -> ModelInfo:
    return caller.manager.describe_model()


def _refuse_images(error: BadImagesError, uploads: Sequence[Upload]) -> Response:
    images = [
        schemas.BadImage(index=at, filename=uploads[at].filename, reason=reason)
        for at, reason in error.reasons.items()
    ]
    titles = (
        f"image {bad.index}" if bad.filename in (None, "", *NO_FILE_NAMES) else bad.filename
        for bad in images
    )
    detail = "; ".join(f"{title}: {bad.reason}" for title, bad in zip(titles, images, strict=True))
    problem = schemas.Problem(detail=detail, code=error.code, images=images)
    return JSONResponse(problem.model_dump(), 422)
