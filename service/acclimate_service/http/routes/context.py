"""What every route needs to know of its request."""

import asyncio
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request
from fastapi.security import HTTPBearer
from starlette.requests import ClientDisconnect

from acclimate.streams import StreamManager
from acclimate.types import StreamKey
from acclimate_service.http import schemas
from acclimate_service.serving.pipeline import Pipeline


@dataclass(frozen=True)
class _Caller:
    pipeline: Pipeline
    manager: StreamManager
    owner: str

    def key(self, stream: str) -> StreamKey:
        """A request reaches the streams of its own API key, and no others."""
        return StreamKey(self.owner, stream)


async def _find_pipeline(request: Request) -> Pipeline:
    pipeline: Pipeline = request.app.state.pipeline
    return pipeline


async def _find_caller(request: Request) -> _Caller:
    pipeline = await _find_pipeline(request)
    return _Caller(pipeline, pipeline.manager, request.scope["owner"])


PipelineOfApp = Annotated[Pipeline, Depends(_find_pipeline)]
Caller = Annotated[_Caller, Depends(_find_caller)]
OneStream = Annotated[schemas.StreamQuery, Query()]
NoQuery = Annotated[schemas.NoQuery, Query()]


def create_router(tag: str, problem: type = schemas.Problem) -> APIRouter:
    # The bearer scheme only gives the docs their Authorize button; `access` does the checking.
    return APIRouter(
        tags=[tag],
        dependencies=[Depends(HTTPBearer(auto_error=False))],
        responses={"4XX": {"model": problem}, "503": {"model": problem}},
    )


async def while_connected[T](request: Request, work: Coroutine[None, None, T]) -> T:
    """Drops the work if its client leaves. The body must have been read."""
    working, leaving = asyncio.create_task(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()
