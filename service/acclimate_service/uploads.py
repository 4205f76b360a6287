"""Reads the images of a request: multipart, JSON with base64, or one raw body."""

import asyncio
import base64
import sys
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from acclimate import ImageError
from acclimate_service.body_limit import check_nesting
from acclimate_service.errors import BadRequestError, TooLargeError
from acclimate_service.limits import MAX_IMAGES
from acclimate_service.schemas import describe_problems

# Well past the limit on images, whose refusal is the clearer one.
_MOST_PARTS = 10_000
_URL_SAFE_TO_STANDARD = str.maketrans("-_", "+/", " \t\r\n=")


@dataclass(frozen=True)
class Upload:
    content: bytes | ImageError
    filename: str | None = None


class _InMemoryParser(MultiPartParser):
    # The limit on queued bytes bounds the memory, and a full disk must not stop predictions.
    spool_max_size = sys.maxsize


class Base64Images(BaseModel):
    model_config = ConfigDict(extra="forbid")

    images: list[str] = Field(description="Each image in base64, bare or as a data URI.")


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


async def read_uploads(request: Request) -> list[Upload]:
    content_type = request.headers.get("content-type", "").lower()
    if content_type.startswith("multipart/form-data"):
        uploads = await _read_form(request)
    else:
        body = await request.body()
        # `curl -d` announces JSON as a form, and no image starts with a brace.
        if content_type.startswith("application/json") or body.startswith(b"{"):
            uploads = await asyncio.to_thread(_read_json, body)
        else:
            uploads = [Upload(body)] if body else []
    if not uploads:
        raise BadRequestError("The request has no images: try curl -F images=@photo.jpg.")
    return uploads


async def _read_form(request: Request) -> list[Upload]:
    uploads = []
    try:
        form = await _InMemoryParser(
            request.headers, request.stream(), max_files=_MOST_PARTS
        ).parse()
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
            else:
                uploads.append(Upload(ImageError("text, not a file (with curl, put @ before it)")))
    finally:
        await form.close()
    return uploads


def check_json_size(body: bytes) -> None:
    """Before parsing, which is costly for such bodies. Base64 has no commas."""
    check_nesting(body[: 2**16])
    if body.count(b",") > _MOST_PARTS:
        raise TooLargeError(
            f"The JSON has more items than the limit of {MAX_IMAGES} images: "
            "send encoded files as BYTES or base64, not pixels as numbers."
        )


def _read_json(body: bytes) -> list[Upload]:
    check_json_size(body)
    try:
        images = Base64Images.model_validate_json(body).images
    except ValidationError as error:
        raise BadRequestError(
            f'{describe_problems(error.errors())} Send {{"images": ["<base64>", ...]}}, '
            "and options in the query string."
        ) from None
    return [Upload(decode_base64(text)) for text in images]


def decode_base64(text: str) -> bytes | ImageError:
    if text.lstrip().startswith("data:"):
        text = text.partition(",")[2]
    text = text.translate(_URL_SAFE_TO_STANDARD)
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        return ImageError("not valid base64")
