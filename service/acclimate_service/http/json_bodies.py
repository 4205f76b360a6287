"""Checks on JSON before it is parsed, and the images in it."""

import binascii
import re
from typing import Annotated

import numpy as np
from pydantic import WithJsonSchema
from starlette.exceptions import HTTPException

from acclimate import ImageError
from acclimate_service import settings
from acclimate_service.errors import TooLargeError

# Parsing copies a body's strings, and decoding one of them takes two more copies at most.
COPIES_TO_PARSE = 3
_URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")
# As bytes: in a str, one emoji would make every character take four.
Base64 = Annotated[bytes, WithJsonSchema({"type": "string"})]
_ALL_BUT_BRACKETS = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[^"\[\]{}]++', re.DOTALL)


def check_nesting(json_text: bytes) -> None:
    brackets = np.frombuffer(_ALL_BUT_BRACKETS.sub(b"", json_text), np.uint8)
    if (
        np.where(np.isin(brackets, list(b"[{")), 1, -1).cumsum().max(initial=0)
        > settings.MAX_JSON_DEPTH
    ):
        raise HTTPException(
            413, f"The JSON nests deeper than the limit of {settings.MAX_JSON_DEPTH}."
        )


def check_json_size(body: bytes | bytearray, scores: int = 0) -> None:
    """Before parsing, which is costly for such bodies. Base64 has no commas.

    `scores` is how many an image may come with.
    """
    check_nesting(bytes(body[: 2**16]))
    if body.count(b",") > settings.MAX_PARTS + settings.MAX_IMAGES * scores:
        raise TooLargeError(
            f"The JSON has more items than the limit of {settings.MAX_IMAGES} images: "
            "send encoded files as BYTES or base64, not pixels as numbers."
        )


def decode_base64(texts: list[bytes]) -> list[bytes | ImageError]:
    """Empties the list as it goes, so that no image is held twice for long."""
    images: list[bytes | ImageError] = []
    while texts:
        text = texts.pop()
        if re.match(rb"\s*data:", text):
            text = text.partition(b",")[2]
        text = text.translate(_URL_SAFE_TO_STANDARD, b" \t\r\n=")
        text += b"=" * (-len(text) % 4)
        try:
            images.append(binascii.a2b_base64(text, strict_mode=True))
        except ValueError:
            images.append(ImageError("not valid base64"))
    return images[::-1]
