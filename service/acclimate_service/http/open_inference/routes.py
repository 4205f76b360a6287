"""The protocol's routes. The one model is named `acclimate`, and has the one version 1."""

from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any

from fastapi import Depends, HTTPException, Request, Response
from pydantic import BaseModel

from acclimate import ImageError
from acclimate.streams import Metadata
from acclimate_service.http.open_inference import messages
from acclimate_service.http.open_inference.messages import InferRequest
from acclimate_service.http.routes.context import (
    Caller,
    NoQuery,
    PipelineOfApp,
    create_router,
    while_connected,
)
from acclimate_service.http.routes.monitoring import check_health
from acclimate_service.http.uploads import count_scores, parse_body, read_body

NAME, VERSION = "acclimate", "1"

_BODY = {
    "application/json": {
        "schema": {"type": "object"},
        "example": {
            "parameters": {"stream": "door-3"},
            "inputs": [{"name": "images", "datatype": "BYTES", "shape": [1], "data": ["<base64>"]}],
        },
    }
}


class ProtocolProblem(BaseModel):
    error: str


async def _check_model(name: str, request: Request) -> None:
    if (name, request.path_params.get("version", VERSION)) != (NAME, VERSION):
        raise HTTPException(404, f"The one model here is named {NAME}, in version {VERSION}.")


router = create_router("open inference protocol", ProtocolProblem)


def _model_route(method: str, ending: str, **details: Any) -> Callable[[Callable[..., Any]], None]:
    """Each is reached with and without a version."""

    def add(route: Callable[..., Any]) -> None:
        for part in ("", "/versions/{version}"):
            router.add_api_route(
                f"/v2/models/{{name}}{part}{ending}",
                route,
                methods=[method],
                dependencies=[Depends(_check_model)],
                include_in_schema=not part,
                **details,
            )

    return add


@router.get("/v2")
async def describe_server() -> dict[str, Any]:
    extensions = ["binary_tensor_data", "parameters", "sequence", "sequence(string_id)"]
    return {"name": NAME, "version": version("acclimate"), "extensions": extensions}


@router.get("/v2/health/live")
async def check_live(pipeline: PipelineOfApp) -> dict[str, bool]:
    await check_health(pipeline)
    return {"live": True}


@router.get("/v2/health/ready")
async def check_ready(pipeline: PipelineOfApp) -> dict[str, bool]:
    await check_health(pipeline)
    return {"ready": True}


@_model_route("GET", "/ready")
async def check_model_ready(pipeline: PipelineOfApp) -> dict[str, Any]:
    return {"name": NAME, **await check_ready(pipeline)}


@_model_route("GET", "")
async def describe_tensors() -> dict[str, Any]:
    def describe(name: str, datatype: str) -> dict[str, Any]:
        return {"name": name, "datatype": datatype, "shape": [-1]}

    return {
        "name": NAME,
        "versions": [VERSION],
        "platform": NAME,
        "inputs": [describe(messages.INPUT, "BYTES")],
        "outputs": [describe(name, each.datatype) for name, each in messages.OUTPUTS.items()],
    }


@_model_route("POST", "/infer", openapi_extra={"requestBody": {"required": True, "content": _BODY}})
async def infer(request: Request, _: NoQuery, caller: Caller) -> Response:
    """As /predict. The stream is the parameter `stream`, or else `sequence_id`."""

    def parse(body: bytearray) -> tuple[InferRequest, Sequence[bytes | ImageError], dict[str, Any]]:
        asked, binary = InferRequest.parse(request.headers, body, count_scores(caller.pipeline))
        return asked, *asked.read_inputs(binary)

    asked, images, beside = await parse_body(caller.pipeline, await read_body(request), parse)
    key, wanted = caller.key(asked.stream), asked.choose_outputs()
    work = caller.pipeline.predict(
        images, key, top_k=1, learn=asked.learn, metadata=Metadata(**beside)
    )
    predictions = await while_connected(request, work)
    head: dict[str, Any] = {"model_name": NAME, "model_version": VERSION}
    head |= {"id": asked.id} if asked.id is not None else {}
    head["parameters"] = {"stream": key.name, "shadow": predictions[0].shadow}
    text, tensors = messages.write_response(head, wanted, predictions)
    if not tensors:
        return Response(text, media_type="application/json")
    headers = {messages.HEADER_LENGTH: str(len(text))}
    return Response(text + tensors, headers=headers, media_type="application/octet-stream")
