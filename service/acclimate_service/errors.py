"""The service's own errors, and the HTTP status that each error means."""

from collections.abc import Mapping

from starlette.responses import JSONResponse, Response
from starlette.types import Scope

from acclimate.errors import (
    AcclimateError,
    FeedbackError,
    ImageError,
    LabelError,
    ModelError,
    SettingError,
    StateError,
    TooManyStreamsError,
    UnknownStreamError,
)
from acclimate_service.http.paths import is_open_inference
from acclimate_service.limits import RETRY_AFTER_SECONDS


class BadRequestError(AcclimateError):
    """The body is not in a form that the route takes."""


class TooLargeError(AcclimateError):
    """One request asks for more than a limit allows."""


class OverloadedError(AcclimateError):
    """The queue is full."""


class InferenceError(AcclimateError):
    """The models failed on a request that was in order."""


STATUSES: dict[type[AcclimateError], int] = {
    BadRequestError: 400,
    UnknownStreamError: 404,
    TooManyStreamsError: 409,
    TooLargeError: 413,
    FeedbackError: 422,
    ImageError: 422,
    LabelError: 422,
    SettingError: 422,
    OverloadedError: 429,
    ModelError: 500,
    InferenceError: 500,
    StateError: 503,
}


def refuse(
    scope: Scope, status: int, detail: str, headers: Mapping[str, str] | None = None
) -> Response:
    field = "error" if is_open_inference(scope["path"]) else "detail"
    retry = {"Retry-After": str(RETRY_AFTER_SECONDS)} if status in (429, 503) else {}
    # A detail may quote a client's text, in which JSON can put half a surrogate pair.
    content = {field: detail.encode(errors="replace").decode()}
    return JSONResponse(content, status, {**retry, **(headers or {})})
