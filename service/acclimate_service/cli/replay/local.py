"""Replays through the server's own pipeline, with no HTTP."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from acclimate import ModelInfo, StreamInfo
from acclimate.streams import Encoded, Metadata, Router, StreamFactory, StreamManager, StreamPool
from acclimate.types import StreamKey
from acclimate_service.cli.replay.target import Answer
from acclimate_service.serving.decoding import Images
from acclimate_service.serving.pipeline import Pipeline
from acclimate_service.settings import Settings

_MOST_CACHED_BYTES = 1 << 30


class _CachingPipeline(Pipeline):
    """Spares the later orders the models' passes. The first is timed, so it reads no cache."""

    def __init__(self, manager: StreamManager, settings: Settings) -> None:
        super().__init__(manager, settings)
        self.is_filling = self.is_reading = False
        self._cache: dict[bytes, Encoded] = {}
        self._bytes = 0

    async def encode(
        self, key: StreamKey, images: Images, metadata: Metadata, router: Router | None
    ) -> Encoded:
        if not self.is_filling:
            return await super().encode(key, images, metadata, router)
        keys = [hashlib.sha256(each).digest() for each in images if isinstance(each, bytes)]
        is_cached = all(each in self._cache for each in keys)
        if self.is_reading and is_cached and not self.manager.is_shadow(key):
            return Encoded.join([self._cache[each] for each in keys])
        # Another order may need the generic features of an image that this one skips.
        batch = await super().encode(key, images, metadata, None if self.is_reading else router)
        light, is_whole = replace(batch, images=()), batch.generic_features.any(1).tolist()
        for at, digest in enumerate(keys):
            if is_whole[at] and digest not in self._cache and self._bytes <= _MOST_CACHED_BYTES:
                self._cache[digest] = one = light.select([at])
                tensors = one.logits, one.source_features, one.generic_features, *one.crops
                self._bytes += sum(each.nbytes for each in tensors)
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
