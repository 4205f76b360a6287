"""Reads the images of a request: multipart, JSON with base64, or one raw body."""

import asyncio
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import Field, ValidationError
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from acclimate import ImageError
from acclimate_service.errors import BadRequestError
from acclimate_service.http.json_bodies import (
    COPIES_TO_PARSE,
    Base64,
    check_json_size,
    decode_base64,
)
from acclimate_service.http.schemas import Strict, describe_problems
from acclimate_service.serving.pipeline import Pipeline
from acclimate_service.settings import MAX_PARTS

# Up to this size, a body is parsed at once, and does not wait behind large images.
_SMALL_BODY_BYTES = 4 << 20


@dataclass(frozen=True)
class Upload:
    content: bytes | ImageError
    filename: str | None = None


class _InMemoryParser(MultiPartParser):
    # The limit on queued bytes bounds the memory, and a full disk must not stop predictions.
    spool_max_size = sys.maxsize


class Base64Images(Strict):
    images: list[Base64] = Field(description="Each image in base64, bare or as a data URI.")


# FastAPI cannot derive a body that has three forms.
_FILE = {"type": "string", "format": "binary"}
REQUEST_BODY: dict[str, Any] = {
    "required": True,
    "content": {
        "multipart/form-data": {
            "schema": {
                "type": "object",
                "required": ["images"],
                "properties": {"images": {"type": "array", "items": _FILE}},
            }
        },
        "application/json": {"schema": Base64Images.model_json_schema()},
        "application/octet-stream": {"schema": _FILE},
    },
}


async def read_body(request: Request) -> bytearray:
    """Starlette's own holds it twice, and then for as long as the request lasts."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
    return body


async def parse_body[T](pipeline: Pipeline, body: bytearray, parse: Callable[[bytearray], T]) -> T:
    """Within the bound on decoding's memory."""
    if len(body) > _SMALL_BODY_BYTES:
        parse = pipeline.manager.encoder.decode_budget.reserve(COPIES_TO_PARSE * len(body))(parse)
    return await asyncio.to_thread(parse, body)


async def read_uploads(request: Request) -> list[Upload] | bytearray:
    """JSON is returned as it came, for `read_json`."""
    content_type = request.headers.get("content-type", "").lower()
    if content_type.startswith("multipart/form-data"):
        return await _read_form(request)
    body = await read_body(request)
    # `curl -d` announces JSON as a form, and no image starts with a brace.
    if content_type.startswith("application/json") or body.startswith(b"{"):
        return body
    return [Upload(bytes(body))] if body else []


async def _read_form(request: Request) -> list[Upload]:
    uploads = []
    try:
        form = await _InMemoryParser(request.headers, request.stream(), max_files=MAX_PARTS).parse()
    except MultiPartException as error:
        raise BadRequestError(f"The form cannot be read: {error.message}") from None
    try:
        for field, value in form.multi_items():
            if field != "images":
                raise BadRequestError(
                    f"Unknown form field {field[:50]!r}: send files as `images`, "
                    "and options in the query string."
                )
            if isinstance(value, UploadFile):
                uploads.append(Upload(await value.read(), (value.filename or "")[:200]))
                # Now, or every file would be held twice.
                await value.close()
            else:
                uploads.append(Upload(ImageError("text, not a file (with curl, put @ before it)")))
    finally:
        await form.close()
    return uploads


def read_json(body: bytearray) -> list[Upload]:
    check_json_size(body)
    try:
        images = Base64Images.model_validate_json(body).images
    except ValidationError as error:
        raise BadRequestError(
            f'{describe_problems(error.errors())} Send {{"images": ["<base64>", ...]}}, '
            "and options in the query string."
        ) from None
    body.clear()
    return list(map(Upload, decode_base64(images)))
