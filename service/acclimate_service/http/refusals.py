"""Turns every refusal into one JSON shape: a `Problem`, or under /v2 the protocol's."""

from collections.abc import Mapping
from functools import partial

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response
from starlette.types import Scope

from acclimate import errors
from acclimate_service.errors import BadRequestError, OverloadedError, TooLargeError
from acclimate_service.http.paths import is_open_inference
from acclimate_service.http.schemas import describe_problems
from acclimate_service.settings import RETRY_AFTER_SECONDS

_STATUSES: dict[type[errors.AcclimateError], int] = {
    BadRequestError: 400,
    errors.UnknownStreamError: 404,
    errors.UnknownImageError: 404,
    errors.TooManyStreamsError: 409,
    TooLargeError: 413,
    errors.FeedbackError: 422,
    errors.ImageError: 422,
    errors.LabelError: 422,
    errors.ScoresError: 422,
    errors.SettingError: 422,
    OverloadedError: 429,
    errors.ModelError: 500,
    errors.ModelServerError: 502,
    errors.StateError: 503,
}
# For refusals that come from no error of ours.
_CODES = {
    401: "unauthorized",
    403: "forbidden",
    404: "not_found",
    408: "too_slow",
    413: TooLargeError.code,
    422: errors.SettingError.code,
    429: OverloadedError.code,
    503: "unavailable",
}
_CLIENT_CLOSED_REQUEST = 499


def refuse(
    scope: Scope,
    status: int,
    detail: str,
    headers: Mapping[str, str] | None = None,
    code: str | None = None,
) -> Response:
    # A detail may quote a client's text, in which JSON can put half a surrogate pair.
    detail = detail.encode(errors="replace").decode()
    content = {"detail": detail, "code": code or _CODES.get(status, BadRequestError.code)}
    retry = {"Retry-After": str(RETRY_AFTER_SECONDS)} if status in (429, 503) else {}
    content = {"error": detail} if is_open_inference(scope["path"]) else content
    return JSONResponse(content, status, {**retry, **(headers or {})})


def install_error_handlers(app: FastAPI) -> None:
    for kind, status in _STATUSES.items():
        app.add_exception_handler(kind, partial(_refuse_error, status, kind.code))

    @app.exception_handler(RequestValidationError)
    async def refuse_invalid(request: Request, error: RequestValidationError) -> Response:
        detail = describe_problems(error.errors())
        if isinstance(error.body, bytes) or error.errors()[0]["type"] == "json_invalid":
            detail = "Send valid JSON, with the header `Content-Type: application/json`."
        return refuse(request.scope, 422, detail)

    @app.exception_handler(HTTPException)
    async def refuse_as_raised(request: Request, error: HTTPException) -> Response:
        return refuse(request.scope, error.status_code, error.detail, error.headers)

    @app.exception_handler(ClientDisconnect)
    async def note_disconnect(_: Request, _error: ClientDisconnect) -> Response:
        return Response(status_code=_CLIENT_CLOSED_REQUEST)


async def _refuse_error(status: int, code: str, request: Request, error: Exception) -> Response:
    return refuse(request.scope, status, str(error), code=code)
