"""Turns every refusal into one JSON shape: a `Problem`, or under /v2 the protocol's."""

from functools import partial

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from acclimate_service.errors import STATUSES, refuse
from acclimate_service.http.schemas import describe_problems

_CLIENT_CLOSED_REQUEST = 499


def install_error_handlers(app: FastAPI) -> None:
    for kind, status in STATUSES.items():
        app.add_exception_handler(kind, partial(_refuse_error, status))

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


async def _refuse_error(status: int, request: Request, error: Exception) -> Response:
    return refuse(request.scope, status, str(error))
