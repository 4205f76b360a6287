"""The way of a request, whatever carried it: admit, decode, encode, then label in its stream."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from acclimate import AcclimateError, Adapter, ImageError, ModelError, Prediction
from acclimate.engines.encoder import Encoded
from acclimate.engines.runner import PreparedImage, check_prepared
from acclimate.errors import first_line
from acclimate.imaging import ImageInput, count_pixels
from acclimate.imaging.image_file import MAX_PIXELS
from acclimate.learners.online import LearningSettings
from acclimate.options import NO_LEARNER, StreamKey
from acclimate_service.errors import InferenceError, OverloadedError, TooLargeError
from acclimate_service.limits import MAX_IMAGES, MAX_REQUEST_PIXELS, Limits
from acclimate_service.serving.batcher import Batcher
from acclimate_service.serving.workers import Lane, Lanes
from acclimate_service.settings import STREAM_SERIES
from acclimate_service.telemetry.metrics import Metrics

T = TypeVar("T")

logger = logging.getLogger(__name__)

# No stream has an empty name.
_ASIDE = StreamKey("", "")


class Pipeline:
    def __init__(
        self,
        adapter: Adapter,
        *,
        max_queue: int = Limits.max_queue,
        stream_series: int = STREAM_SERIES,
    ) -> None:
        adapter.warm_up()
        self.adapter = adapter
        self.healthy = True
        self.metrics = Metrics(adapter, stream_series)
        adapter.on_step, adapter.on_drift = self.metrics.count_step, self.metrics.drift_changes.inc
        self.metrics.ready.set_function(lambda: self.healthy)
        self.metrics.queue_depth.set_function(lambda: self._admitted)
        self._scheduler = Batcher(adapter.encoder, self.metrics)
        self._lanes = Lanes()
        self._max_queue = max_queue
        self._admitted = self._admitted_to_learn = 0

    def check_room(self, key: StreamKey, images: int) -> None:
        if images > MAX_IMAGES:
            raise TooLargeError(f"{images} images are over the limit of {MAX_IMAGES} a request.")
        if self._admitted and self._admitted + images > self._max_queue:
            raise OverloadedError(f"The queue's limit of {self._max_queue} images is reached.")
        learning, share = self._admitted_to_learn, self._max_queue // 2
        if learning and learning + images > share and self._learns(key):
            raise OverloadedError(f"The limit of {share} images waiting for learners is reached.")

    async def predict(
        self,
        images: Sequence[ImageInput | ImageError],
        key: StreamKey,
        *,
        top_k: int,
        explain: bool = False,
    ) -> list[Prediction]:
        """An item may be the error that reading it raised, to be reported with the others."""
        self.check_room(key, len(images))
        to_learn = len(images) * self._learns(key)
        self._admitted += len(images)
        self._admitted_to_learn += to_learn
        try:
            with self._lanes.queue(key) as earlier_changes:
                with self.metrics.stage_seconds.labels("decode").time():
                    prepared = await self._decode(images, key)
                batch = await asyncio.wrap_future(self._scheduler.encode(prepared))
                await earlier_changes
                answer = partial(self._answer, batch, key, top_k, explain)
                lane = partial(self._choose_lane, key, len(batch))
                predictions = await self._lanes.run(key, lane, answer)
            self.healthy = True
            return predictions
        except ModelError as error:
            await asyncio.to_thread(self._check_health, error)
            raise
        except AcclimateError:
            raise
        except Exception as error:
            await asyncio.to_thread(self._check_health, error)
            raise InferenceError(f"The models failed ({first_line(error)}).") from error
        finally:
            self._admitted -= len(images)
            self._admitted_to_learn -= to_learn

    async def call(self, key: StreamKey, function: Callable[[], T]) -> T:
        """Changes to a stream go through here, so that they keep their place among its batches."""
        with self._lanes.queue(key) as earlier_changes:
            await earlier_changes
            return await self._lanes.run(key, lambda: "slow", function)

    async def look(self, key: StreamKey, function: Callable[[], T]) -> T:
        """For quick reads, which need not wait for the store if the stream is in memory."""
        streams = self.adapter.registry.streams
        return await self._lanes.run(key, lambda: "label" if key in streams else "slow", function)

    async def call_aside(self, function: Callable[[], T]) -> T:
        """For costly views. They take turns with each other, and with no stream."""
        return await self.call(_ASIDE, function)

    def close(self) -> None:
        self._scheduler.close()
        self._lanes.close()

    def _find_settings(self, key: StreamKey) -> LearningSettings:
        stream = self.adapter.registry.streams.get(key)
        return stream.settings if stream else self.adapter.factory.learning

    def _learns(self, key: StreamKey) -> bool:
        return self._find_settings(key).learner != NO_LEARNER

    def _choose_lane(self, key: StreamKey, images: int) -> Lane:
        stream = self.adapter.registry.streams.get(key)
        if not self._learns(key):
            return "label" if stream else "slow"
        gathered = stream.learning.gathered if stream and stream.learning else 0
        return "step" if gathered + images >= self._find_settings(key).step_images else "slow"

    def _answer(
        self, batch: Encoded, key: StreamKey, top_k: int, explain: bool
    ) -> list[Prediction]:
        adapter = self.adapter.for_owner(key.owner)
        with self.metrics.stage_seconds.labels("label").time():
            predictions = adapter.answer(batch, stream=key.name, top_k=top_k, explain=explain)
        self.metrics.count_answers(predictions)
        return predictions

    def _check_health(self, error: Exception) -> None:
        """A request can be at fault. Only failing on images of our own too blames the models."""
        logger.error("A request failed in the models.", exc_info=error)
        try:
            self.adapter.check_models()
        except Exception:
            self.healthy = False

    async def _decode(
        self, images: Sequence[ImageInput | ImageError], key: StreamKey
    ) -> list[PreparedImage]:
        if len(images) * MAX_PIXELS > MAX_REQUEST_PIXELS:
            await asyncio.to_thread(_check_pixels, images)
        decoders, prepare = self.adapter.decoders, self.adapter.encoder.try_prepare
        exact = self.adapter.for_owner(key.owner).expects_shadow(key.name)
        decoding = [asyncio.wrap_future(decoders.submit(prepare, image, exact)) for image in images]
        return check_prepared(await asyncio.gather(*decoding))


def _check_pixels(images: Sequence[ImageInput | ImageError]) -> None:
    pixels = sum(count_pixels(image) for image in images if isinstance(image, bytes))
    if pixels > MAX_REQUEST_PIXELS:
        raise TooLargeError(
            f"{pixels:,} pixels are over the limit of {MAX_REQUEST_PIXELS:,} a request."
        )
