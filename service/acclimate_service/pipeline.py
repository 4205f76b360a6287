"""The way of a request, whatever carried it: admit, decode, then hand to the model thread."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import torch

from acclimate import Adapter, BadImagesError, ImageError, Prediction
from acclimate.encoder import PreparedImage
from acclimate.images import ImageInput
from acclimate_service.errors import OverloadedError, TooLargeError
from acclimate_service.limits import MAX_IMAGES, MAX_QUEUE
from acclimate_service.metrics import Metrics
from acclimate_service.scheduler import Scheduler

T = TypeVar("T")


class Pipeline:
    def __init__(self, load: Callable[[], Adapter], *, max_queue: int = MAX_QUEUE) -> None:
        self.metrics = Metrics()
        self._scheduler = Scheduler(load, self.metrics)
        self.adapter = self._scheduler.adapter
        self._decoders = ThreadPoolExecutor(torch.get_num_threads(), thread_name_prefix="decode")
        self._max_queue = max_queue
        self._admitted = 0
        self.metrics.queue_depth.set_function(lambda: self._admitted)
        self.metrics.streams.set_function(lambda: len(self.adapter.streams()))
        self.metrics.bank_size.set_function(
            lambda: sum(stream.bank_size for stream in self.adapter.streams())
        )

    @property
    def healthy(self) -> bool:
        return self._scheduler.healthy

    def check_room(self, images: int) -> None:
        if images > MAX_IMAGES:
            raise TooLargeError(f"{images} images are over the limit of {MAX_IMAGES} a request.")
        if self._admitted and self._admitted + images > self._max_queue:
            raise OverloadedError(f"The queue's limit of {self._max_queue} images is reached.")

    async def predict(
        self,
        images: Sequence[ImageInput | ImageError],
        *,
        stream: str,
        top_k: int,
        explain: bool = False,
    ) -> list[Prediction]:
        """An item may be the error that reading it raised, to be reported with the others."""
        self.check_room(len(images))
        self._admitted += len(images)
        try:
            with self.metrics.stage_seconds.labels("decode").time():
                prepared = await self._decode(images)
            answer = partial(self.adapter.answer, stream=stream, top_k=top_k, explain=explain)
            predictions = await asyncio.wrap_future(self._scheduler.predict(prepared, answer))
        finally:
            self._admitted -= len(images)
        self.metrics.count_answers(predictions)
        return predictions

    async def call(self, function: Callable[[], T]) -> T:
        """Changes to a stream go through here, so that they keep their place among its batches."""
        return await asyncio.wrap_future(self._scheduler.call(function))

    def close(self) -> None:
        self._decoders.shutdown()
        self._scheduler.close()

    async def _decode(self, images: Sequence[ImageInput | ImageError]) -> list[PreparedImage]:
        loop = asyncio.get_running_loop()
        results = await asyncio.gather(
            *(loop.run_in_executor(self._decoders, self._prepare, image) for image in images)
        )
        reasons = {at: result for at, result in enumerate(results) if isinstance(result, str)}
        if reasons:
            raise BadImagesError(reasons)
        return [result for result in results if isinstance(result, PreparedImage)]

    def _prepare(self, image: ImageInput | ImageError) -> PreparedImage | str:
        if isinstance(image, ImageError):
            return str(image)
        try:
            return self.adapter.encoder.prepare(image)
        except ImageError as error:
            return str(error)
