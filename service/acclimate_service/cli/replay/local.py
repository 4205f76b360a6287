"""Replays through the server's own pipeline, with no HTTP."""

from collections.abc import Mapping, Sequence

from acclimate import ModelInfo
from acclimate.streams import StreamFactory, StreamManager, StreamPool
from acclimate.types import StreamKey
from acclimate_service.cli.replay.target import Answer
from acclimate_service.serving.pipeline import Pipeline
from acclimate_service.settings import Settings


class LocalTarget:
    def __init__(self, settings: Settings) -> None:
        self._manager = StreamManager(StreamPool(StreamFactory(settings)))
        self._pipeline = Pipeline(self._manager, settings)

    async def describe_model(self) -> ModelInfo:
        return self._manager.describe_model()

    async def open_stream(self, stream: str) -> None:
        await self._pipeline.change(self._manager.configure, StreamKey("", stream), {})

    async def predict(self, images: Sequence[bytes], stream: str) -> list[Answer]:
        predictions = await self._pipeline.predict(images, StreamKey("", stream), top_k=1)
        return list(map(Answer.of, predictions))

    async def suggest(self, count: int, stream: str) -> list[str]:
        images = await self._pipeline.change(self._manager.suggest, StreamKey("", stream), count)
        return [image.id for image in images]

    async def feedback(self, labels: Mapping[str, int], stream: str) -> None:
        await self._pipeline.change(self._manager.feedback, StreamKey("", stream), labels)

    async def forget(self, stream: str) -> None:
        await self._pipeline.change(self._manager.forget, StreamKey("", stream))

    async def aclose(self) -> None:
        self._pipeline.close()
