"""Reads the images of a request: multipart, JSON with base64, or one raw body."""

import asyncio
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from pydantic import Field, StrictFloat, StrictInt, StrictStr, ValidationError
from pydantic_core import from_json
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from acclimate import ImageError, ScoresError
from acclimate.options import MAX_IMAGE_NAME, NO_FILE_NAMES
from acclimate.streams import Metadata
from acclimate_service.errors import BadRequestError, TooLargeError
from acclimate_service.http.json_bodies import (
    COPIES_TO_PARSE,
    Base64,
    check_json_size,
    decode_base64,
)
from acclimate_service.http.schemas import Strict, describe_problems
from acclimate_service.serving.pipeline import Pipeline
from acclimate_service.settings import MAX_IMAGES, MAX_PARTS

# Up to this size, a body is parsed at once, and does not wait behind large images.
_SMALL_BODY_BYTES = 4 << 20
_BYTES_A_SCORE = 32
_SCORES = "For an external model: a list for each image."


@dataclass(frozen=True)
class Upload:
    content: bytes | ImageError
    filename: str | None = None


@dataclass(frozen=True)
class Uploads:
    images: list[Upload]
    fields: dict[str, Any]
    """Those of `Metadata` that were sent."""

    @property
    def metadata(self) -> Metadata:
        files = (each.filename for each in self.images)
        names = [None if name in NO_FILE_NAMES else name or None for name in files]
        return Metadata(**{"names": names} | self.fields)


class _InMemoryParser(MultiPartParser):
    # The limit on queued bytes bounds the memory, and a full disk must not stop predictions.
    spool_max_size = sys.maxsize


class JsonBody(Strict):
    images: list[Base64] = Field(description="Each image in base64, bare or as a data URI.")
    names: list[StrictStr | StrictInt | None] | None = Field(None, description="Your own ids.")
    logits: list[list[StrictFloat]] | list[StrictFloat] | None = Field(None, description=_SCORES)
    probabilities: list[list[StrictFloat]] | list[StrictFloat] | None = Field(
        None, description=_SCORES
    )


# FastAPI cannot derive a body that has three forms.
_FILE = {"type": "string", "format": "binary"}
_FIELDS = [each.name for each in fields(Metadata)]
_LIST = {"type": "string", "default": "", "description": "A JSON list, with an item per image."}
REQUEST_BODY: dict[str, Any] = {
    "required": True,
    "content": {
        "multipart/form-data": {
            "schema": {
                "type": "object",
                "required": ["images"],
                "properties": {"images": {"type": "array", "items": _FILE}}
                | dict.fromkeys(_FIELDS, _LIST),
            }
        },
        "application/json": {"schema": JsonBody.model_json_schema()},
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


def count_scores(pipeline: Pipeline) -> int:
    """How many an image may come with."""
    source = pipeline.manager.encoder.source
    return len(source.labels) if source.origin == "external" else 0


async def read_uploads(request: Request, scores: int) -> Uploads | bytearray:
    """JSON is returned as it came, for `read_json`."""
    content_type = request.headers.get("content-type", "").lower()
    if content_type.startswith("multipart/form-data"):
        return await _read_form(request, scores)
    body = await read_body(request)
    # `curl -d` announces JSON as a form, and no image starts with a brace.
    if content_type.startswith("application/json") or body.startswith(b"{"):
        return body
    return Uploads([Upload(bytes(body))] if body else [], {})


async def _read_form(request: Request, scores: int) -> Uploads:
    uploads, texts = [], defaultdict[str, list[str]](list)
    room = MAX_IMAGES * (6 * MAX_IMAGE_NAME + _BYTES_A_SCORE * scores)
    limits = {"max_files": MAX_PARTS, "max_fields": MAX_PARTS, "max_part_size": room}
    try:
        form = await _InMemoryParser(request.headers, request.stream(), **limits).parse()
    except MultiPartException as error:
        raise BadRequestError(f"The form cannot be read: {error.message}") from None
    try:
        for field, value in form.multi_items():
            if field in _FIELDS:
                text = value if isinstance(value, str) else await value.read(room + 1)
                if (room := room - len(text)) < 0:
                    raise TooLargeError(f"{field} is longer than {MAX_IMAGES} images can need.")
                texts[field].append(
                    text if isinstance(text, str) else text.decode("utf-8-sig", "replace")
                )
            elif field != "images":
                raise BadRequestError(
                    f"Unknown form field {field[:50]!r}: send files as `images`, "
                    "and options in the query string."
                )
            elif isinstance(value, UploadFile):
                name = (value.filename or "")[-MAX_IMAGE_NAME:]
                uploads.append(Upload(await value.read(), name))
                # Now, or every file would be held twice.
                await value.close()
            else:
                uploads.append(Upload(ImageError("text, not a file (with curl, put @ before it)")))
    finally:
        await form.close()
    # A web form sends its empty fields too.
    filled = {field: each for field, each in texts.items() if any(each)}
    return Uploads(uploads, {field: _read_field(field, each) for field, each in filled.items()})


def _read_field(field: str, texts: list[str]) -> Any:
    """It comes once for each image, or once for all of them, as a JSON list."""
    try:
        if field == "names":
            return from_json(texts[0]) if len(texts) == 1 and texts[0][:1] == "[" else texts
        lists = [from_json(text if "[" in text[:8] else f"[{text}]") for text in texts]
    except ValueError as error:
        if field == "names":
            return texts
        raise ScoresError(f"{field} must be a JSON list of numbers ({error}).") from None
    return lists if len(lists) > 1 else lists[0]


def read_json(scores: int, body: bytearray) -> Uploads:
    check_json_size(body, scores)
    try:
        parsed = JsonBody.model_validate_json(body)
    except ValidationError as error:
        raise BadRequestError(
            f'{describe_problems(error.errors())} Send {{"images": ["<base64>", ...]}}, '
            "and options in the query string."
        ) from None
    body.clear()
    images = list(map(Upload, decode_base64(parsed.images)))
    return Uploads(images, {field: getattr(parsed, field) for field in _FIELDS})
