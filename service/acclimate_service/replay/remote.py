"""Replays over HTTP."""

from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote

import httpx

from acclimate import AcclimateError, BadImagesError, SettingError
from acclimate.errors import first_line
from acclimate.labels import Labels
from acclimate_service.replay.target import Answer

_TIMEOUT_SECONDS = 300


class RequestError(AcclimateError):
    """The server refused a request, or did not answer it."""


class RemoteTarget:
    def __init__(self, url: str, *, api_key: str | None, settings: Mapping[str, Any]) -> None:
        self._url = url.rstrip("/").removesuffix("/predict")
        self._settings = settings
        try:
            self._client = httpx.AsyncClient(
                base_url=self._url if "://" in url else f"http://{self._url}",
                headers={b"Authorization": f"Bearer {api_key}".encode()} if api_key else None,
                timeout=_TIMEOUT_SECONDS,
                # A pool's limit would close the open loop. Idle connections are dropped before
                # the server's five seconds, so that none closes under a request.
                limits=httpx.Limits(max_connections=None, keepalive_expiry=2),
            )
        except httpx.InvalidURL as error:
            raise SettingError(f"{url} is not a URL: write it as http://host:8000.") from error
        if (self._client.base_url.port or 0) > 65535:
            raise SettingError(f"The port in {url} is too large: write it as http://host:8000.")

    async def read_labels(self) -> Labels:
        try:
            model = await self._request("GET", "/model")
        except RequestError as error:
            raise SettingError(
                f"Cannot use the server at {self._url} ({error}): check that `acclimate serve` "
                "runs there, and set ACCLIMATE_API_KEY if it has a key."
            ) from error
        return Labels(model["labels"], model["aliases"])

    async def open_stream(self, stream: str) -> None:
        await self._request("PUT", f"/streams/{quote(stream)}", json=self._settings)

    async def predict(self, images: Sequence[bytes], stream: str) -> list[Answer]:
        reply = await self._request(
            "POST",
            "/predict",
            params={"stream": stream, "top_k": 1},
            files=[("images", (str(at), image)) for at, image in enumerate(images)],
        )
        return [
            Answer(each["id"], each["source"]["class_index"], each["class_index"])
            for each in reply["predictions"]
        ]

    async def suggest(self, count: int, stream: str) -> list[str]:
        query = {"stream": stream, "count": count}
        return list((await self._request("GET", "/feedback/suggestions", params=query))["ids"])

    async def feedback(self, labels: Mapping[str, int], stream: str) -> None:
        body = {"labels": [{"id": id_, "label": label} for id_, label in labels.items()]}
        await self._request("POST", "/feedback", params={"stream": stream}, json=body)

    async def forget(self, stream: str) -> None:
        await self._request("DELETE", f"/streams/{quote(stream)}")

    async def aclose(self) -> None:
        await self._client.aclose()

    async def _request(self, method: str, path: str, **content: Any) -> Any:
        try:
            response = await self._client.request(method, path, **content)
        except httpx.HTTPError as error:
            raise RequestError(first_line(error)) from error
        if response.status_code == httpx.codes.NO_CONTENT:
            return None
        try:
            reply = dict(response.json())
        except (ValueError, TypeError):
            raise RequestError(f"HTTP {response.status_code}: not acclimate's reply") from None
        if response.is_success:
            return reply
        if reply.get("images"):
            raise BadImagesError({bad["index"]: bad["reason"] for bad in reply["images"]})
        raise RequestError(f"HTTP {response.status_code}: {reply.get('detail')}".rstrip("."))
