"""One request and its reply, with no input or output of its own, so that both clients share it."""

import random
import time
from collections.abc import Generator
from functools import cache
from typing import Any

import httpx
from pydantic import TypeAdapter, ValidationError

from acclimate.errors import BadImagesError, RequestError, UnknownStreamError, first_line

type Flow[T] = Generator[httpx.Request | float, Any, T]
"""Yields a request, to be sent its outcome, or the seconds to wait."""
type Outcome = httpx.Response | httpx.HTTPError

_TRY_AGAIN = (httpx.codes.TOO_MANY_REQUESTS, httpx.codes.SERVICE_UNAVAILABLE)
_find_parser = cache(TypeAdapter[Any])


def advance[T](flow: Flow[T], outcome: Outcome | None) -> httpx.Request | float | StopIteration:
    """The end is returned, not raised, since a future cannot carry it."""
    try:
        return flow.send(outcome)
    except StopIteration as end:
        return end


def exchange(request: httpx.Request, retry_seconds: float) -> Flow[httpx.Response]:
    """Returns a success, or raises what the server refused with."""
    deadline = time.monotonic() + retry_seconds
    while True:
        response: Outcome = yield request
        if isinstance(response, httpx.HTTPError):
            server = f"{request.url.scheme}://{request.url.netloc.decode()}"
            raise RequestError(f"No reply from {server} ({first_line(response)}).") from response
        if response.is_success:
            return response
        asked = response.headers.get("retry-after", "")
        # Never sooner than asked, and not all clients at once.
        wait = (int(asked) if asked.isdecimal() else 1) + random.uniform(0, 0.25)
        if response.status_code not in _TRY_AGAIN or time.monotonic() + wait > deadline:
            raise _explain(response)
        yield wait


def parse[T](response: httpx.Response, kind: type[T], field: str | None = None) -> T:
    try:
        reply = response.json()
        parsed: T = _find_parser(kind).validate_python(reply[field] if field else reply)  # type: ignore[arg-type]
    except ValidationError, ValueError, KeyError, TypeError:
        raise RequestError("That is not acclimate's reply.", response.status_code) from None
    return parsed


def _explain(response: httpx.Response) -> Exception:
    detail, problem = parse(response, str, "detail"), response.json()
    if problem.get("images"):
        return BadImagesError({bad["index"]: bad["reason"] for bad in problem["images"]})
    if problem.get("code") == UnknownStreamError.code:
        return UnknownStreamError(detail)
    return RequestError(detail, response.status_code, problem.get("code"))
