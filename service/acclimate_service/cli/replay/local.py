"""Replays through the server's own pipeline, with no HTTP."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from acclimate import ModelInfo, StreamInfo
from acclimate.streams import Encoded, Metadata, StreamFactory, StreamManager, StreamPool
from acclimate.types import StreamKey
from acclimate_service.cli.replay.target import Answer
from acclimate_service.serving.pipeline import Images, Pipeline
from acclimate_service.settings import Settings

_MOST_CACHED_BYTES = 1 << 30


class _CachingPipeline(Pipeline):
    """Spares the later orders the models' passes. The first is timed, so it reads no cache."""

    def __init__(self, manager: StreamManager, settings: Settings) -> None:
        super().__init__(manager, settings)
        self.is_filling = self.is_reading = False
        self._cache: dict[bytes, Encoded] = {}
        self._bytes = 0

    async def encode(self, images: Images, metadata: Metadata, *, exact: bool) -> Encoded:
        if not self.is_filling:
            return await super().encode(images, metadata, exact=exact)
        keys = [hashlib.sha256(each).digest() for each in images if isinstance(each, bytes)]
        if self.is_reading and not exact and all(key in self._cache for key in keys):
            return Encoded.join([self._cache[key] for key in keys])
        batch = await super().encode(images, metadata, exact=exact)
        tensors = batch.logits, batch.source_features, batch.generic_features, *batch.crops
        self._bytes += sum(each.nbytes for each in tensors)
        if self._bytes <= _MOST_CACHED_BYTES:
            light = replace(batch, images=())
            self._cache |= {key: light.select([at]) for at, key in enumerate(keys)}
        return batch


class LocalTarget:
    def __init__(self, settings: Settings, own_settings: Mapping[str, Any]) -> None:
        """`own_settings` are given to each stream."""
        self._manager = StreamManager(StreamPool(StreamFactory(settings)))
        self._pipeline = _CachingPipeline(self._manager, settings)
        self._own_settings = own_settings

    def start_order(self, number: int, orders: int) -> None:
        self._pipeline.is_filling, self._pipeline.is_reading = orders > 1, number > 0

    async def describe_model(self) -> ModelInfo:
        return self._manager.describe_model()

    async def open_stream(self, stream: str) -> None:
        key = StreamKey("", stream)
        await self._pipeline.change(self._manager.configure, key, self._own_settings)

    async def describe(self, stream: str) -> StreamInfo:
        return self._manager.describe(StreamKey("", stream))

    async def predict(
        self, images: Sequence[bytes], stream: str, logits: Any = None
    ) -> list[Answer]:
        predictions = await self._pipeline.predict(
            images, StreamKey("", stream), top_k=1, metadata=Metadata(logits=logits)
        )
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
