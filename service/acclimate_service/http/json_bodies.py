"""Checks on JSON before it is parsed, and the images in it."""

import base64
import re

import numpy as np
from starlette.exceptions import HTTPException

from acclimate import ImageError
from acclimate_service import limits
from acclimate_service.errors import TooLargeError

_URL_SAFE_TO_STANDARD = str.maketrans("-_", "+/", " \t\r\n=")
_ALL_BUT_BRACKETS = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[^"\[\]{}]++', re.DOTALL)


def check_nesting(json_text: bytes) -> None:
    brackets = np.frombuffer(_ALL_BUT_BRACKETS.sub(b"", json_text), np.uint8)
    if (
        np.where(np.isin(brackets, list(b"[{")), 1, -1).cumsum().max(initial=0)
        > limits.MAX_JSON_DEPTH
    ):
        raise HTTPException(
            413, f"The JSON nests deeper than the limit of {limits.MAX_JSON_DEPTH}."
        )


def check_json_size(body: bytes) -> None:
    """Before parsing, which is costly for such bodies. Base64 has no commas."""
    check_nesting(body[: 2**16])
    if body.count(b",") > limits.MAX_PARTS:
        raise TooLargeError(
            f"The JSON has more items than the limit of {limits.MAX_IMAGES} images: "
            "send encoded files as BYTES or base64, not pixels as numbers."
        )


def decode_base64(text: str) -> bytes | ImageError:
    if text.lstrip().startswith("data:"):
        text = text.partition(",")[2]
    text = text.translate(_URL_SAFE_TO_STANDARD)
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        return ImageError("not valid base64")
