"""Replays over HTTP."""

from collections.abc import Mapping, Sequence
from typing import Any

from acclimate import AsyncClient, ModelInfo, RequestError, SettingError, StreamInfo
from acclimate_service.cli.replay.target import Answer
from acclimate_service.settings import MAX_IMAGES


class RemoteTarget:
    def __init__(
        self, url: str, *, api_key: str | None, retry_seconds: float, settings: Mapping[str, Any]
    ) -> None:
        self._settings = settings
        self._client = AsyncClient(
            url, api_key=api_key, retry_seconds=retry_seconds, batch_size=MAX_IMAGES
        )

    async def describe_model(self) -> ModelInfo:
        try:
            return await self._client.model()
        except RequestError as error:
            raise SettingError(f"{error} Check that `acclimate serve` runs at --url.") from error

    def start_order(self, number: int, orders: int) -> None:
        """A server keeps no outputs from one order for the next."""

    async def open_stream(self, stream: str) -> None:
        await self._client.configure(stream, **self._settings)

    async def describe(self, stream: str) -> StreamInfo:
        return await self._client.describe(stream)

    async def predict(
        self, images: Sequence[bytes], stream: str, logits: Any = None
    ) -> list[Answer]:
        predictions = await self._client.predict(images, stream=stream, top_k=1, logits=logits)
        return list(map(Answer.of, predictions))

    async def suggest(self, count: int, stream: str) -> list[str]:
        return await self._client.suggest(count, stream=stream)

    async def feedback(self, labels: Mapping[str, int], stream: str) -> None:
        await self._client.feedback(labels, stream=stream)

    async def forget(self, stream: str) -> None:
        await self._client.forget(stream)

    async def aclose(self) -> None:
        await self._client.aclose()
