"""The front of the application: it checks a request, and takes it to its stream's replica."""

import asyncio
import contextlib
import json
import time
from collections.abc import Iterable
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.parser import text_string_to_metric_families
from ray.exceptions import RayActorError
from ray.serve.exceptions import DeploymentUnavailableError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from acclimate import AcclimateError, options
from acclimate.listing import read_names
from acclimate_service.cli import read_environment
from acclimate_service.http import paths
from acclimate_service.http.access import Access, CheckAccess
from acclimate_service.http.body_limit import LimitBody
from acclimate_service.http.open_inference.messages import InferRequest
from acclimate_service.http.refusals import refuse
from deploy.ray_serve.messages import Call, Reply
from deploy.ray_serve.refusals import Refusals

# Few, in case it is the request that kills replicas.
_ATTEMPTS = 3
_PROBE_SECONDS = 3
_PATIENCE_SECONDS = 1


class Gateway:
    def __init__(self, replicas: Any) -> None:
        settings = read_environment()
        access = Access.decide(settings, loopback_only=False)
        self._replicas = replicas
        is_external = settings.model == options.EXTERNAL
        self._scores = len(read_names(settings.labels, None)) if is_external else 0
        self._asked_at, self._any_runs = 0.0, True
        self._checked = CheckAccess(LimitBody(self._forward, settings, access.names), access)
        self._refusals = Refusals(replicas)

    async def __call__(self, request: Request) -> Any:
        # Ray Serve sends whatever is a Response, and a Response is an ASGI application.
        return _Deferred(self._count_refusals)

    async def _count_refusals(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch(message: Message) -> None:
            if message.get("status", 0) >= 400 and not scope.get("has_reached_replica"):
                self._refusals.count(scope["method"], message["status"])
            await send(message)

        await self._checked(scope, receive, watch)

    async def _forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            response = await self._respond(request, Call.copy(scope, await request.body()))
        except HTTPException as error:
            response = refuse(scope, error.status_code, error.detail, error.headers)
        await response(scope, receive, send)

    async def _respond(self, request: Request, call: Call) -> Response:
        path, replicas = request.scope["path"], self._replicas
        if path == paths.METRICS:
            return await self._gather_metrics(call)
        if not paths.is_public(path):
            stream = await _find_stream(request, self._scores)
            replicas = replicas.options(session_id=json.dumps([request.scope["owner"], stream]))
        for _ in range(_ATTEMPTS):
            # Each request can be made twice: an image is stored once, and a change says its result.
            with contextlib.suppress(RayActorError, DeploymentUnavailableError, TimeoutError):
                async with asyncio.timeout(
                    _PROBE_SECONDS / _ATTEMPTS if path in paths.PROBES else None
                ):
                    reply = await self._wait_while_any_runs(replicas.answer.remote(call))
                request.scope["has_reached_replica"] = True
                return reply.to_response()
        raise HTTPException(503, "No replica has answered.")

    async def _wait_while_any_runs(self, response: Any) -> Reply:
        """Ray Serve would hold a request until a replica has started, which can take minutes."""
        answer = asyncio.ensure_future(response)
        try:
            while not (await asyncio.wait([answer], timeout=_PATIENCE_SECONDS))[0]:
                if not await self._check_any_runs():
                    raise HTTPException(503, "No replica is running.")
            reply: Reply = answer.result()
            return reply
        finally:
            if answer.cancel():
                response.cancel()

    async def _check_any_runs(self) -> bool:
        """Asked anew only now and then, however many requests wait."""
        if time.monotonic() - self._asked_at > _PATIENCE_SECONDS:
            self._asked_at, self._any_runs = time.monotonic(), True
            try:
                asking = self._replicas.broadcast("greet")
                await asking.results_async(timeout_s=0.1, return_exceptions=True)
            except (DeploymentUnavailableError, TimeoutError) as error:
                self._any_runs = isinstance(error, TimeoutError)
        return self._any_runs

    async def _gather_metrics(self, call: Call) -> Response:
        try:
            asking = self._replicas.broadcast("read_metrics", call)
            results = await asking.results_async(timeout_s=_PROBE_SECONDS, return_exceptions=True)
        except DeploymentUnavailableError, TimeoutError:
            raise HTTPException(503, "Not every replica has answered.") from None
        merged = _Merged(each for each in results if isinstance(each, tuple))
        return Response(generate_latest(merged), media_type=CONTENT_TYPE_PLAIN_0_0_4)


async def _find_stream(request: Request, scores: int) -> str:
    path: str = request.scope["path"]
    if path.startswith("/streams/"):
        return path.removeprefix("/streams/")
    if paths.is_infer(path):
        # If it cannot be read, any replica will say why.
        with contextlib.suppress(AcclimateError, HTTPException):
            body = await request.body()
            asked, _ = await asyncio.to_thread(InferRequest.parse, request.headers, body, scores)
            return asked.stream
    return request.query_params.get("stream", options.STREAM)


class _Deferred(Response):
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


class _Merged:
    """Every replica's metrics, told apart by the label `replica`."""

    def __init__(self, texts: Iterable[tuple[str, str]]) -> None:
        self._families: dict[str, Metric] = {}
        for replica, text in texts:
            for family in text_string_to_metric_families(text):
                for sample in family.samples:
                    sample.labels["replica"] = replica
                if (first := self._families.setdefault(family.name, family)) is not family:
                    first.samples += family.samples

    def collect(self) -> Iterable[Metric]:
        return self._families.values()
