"""Replays through the server's own pipeline, with no HTTP."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from acclimate import Adapter, ModelInfo
from acclimate_service.cli.replay.target import Answer
from acclimate_service.serving.pipeline import Pipeline

T = TypeVar("T")


class LocalTarget:
    def __init__(self, adapter_options: Mapping[str, Any]) -> None:
        self._pipeline = Pipeline(Adapter(**adapter_options))
        self._adapter = self._pipeline.adapter

    async def describe_model(self) -> ModelInfo:
        return self._adapter.model()

    async def open_stream(self, stream: str) -> None:
        await self._call(stream, partial(self._adapter.configure, stream))

    async def predict(self, images: Sequence[bytes], stream: str) -> list[Answer]:
        predictions = await self._pipeline.predict(images, self._adapter.key(stream), top_k=1)
        return list(map(Answer.of, predictions))

    async def suggest(self, count: int, stream: str) -> list[str]:
        return await self._call(stream, partial(self._adapter.suggest, count, stream=stream))

    async def feedback(self, labels: Mapping[str, int], stream: str) -> None:
        await self._call(stream, partial(self._adapter.feedback, labels, stream=stream))

    async def forget(self, stream: str) -> None:
        await self._call(stream, partial(self._adapter.forget, stream))

    async def aclose(self) -> None:
        self._pipeline.close()

    async def _call(self, stream: str, function: Callable[[], T]) -> T:
        return await self._pipeline.call(self._adapter.key(stream), function)
