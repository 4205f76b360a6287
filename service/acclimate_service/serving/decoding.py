"""Decodes a request's images, so that no stream takes all the threads."""

import asyncio
from collections.abc import Sequence
from weakref import WeakValueDictionary

from acclimate import ImageError
from acclimate.options import MAX_PIXELS
from acclimate.streams import ImageInput, PreparedImage, StreamManager, check_prepared, count_pixels
from acclimate.types import StreamKey
from acclimate_service.errors import TooLargeError
from acclimate_service.settings import MAX_REQUEST_PIXELS

Images = Sequence[ImageInput | ImageError]


class Decoder:
    """Only for the event loop's thread."""

    def __init__(self, manager: StreamManager) -> None:
        self._encoder = manager.encoder
        self._shares = WeakValueDictionary[StreamKey, asyncio.Semaphore]()

    async def prepare(
        self, key: StreamKey, images: Images, *, exact: bool, lazy: bool
    ) -> list[PreparedImage]:
        if len(images) * MAX_PIXELS > MAX_REQUEST_PIXELS:
            await asyncio.to_thread(_check_pixels, images)
        encoder, loop = self._encoder, asyncio.get_running_loop()
        share = self._shares.setdefault(key, asyncio.Semaphore(encoder.cores))

        async def prepare_one(image: ImageInput | ImageError) -> PreparedImage | str:
            async with share:
                return await loop.run_in_executor(
                    encoder.decoders, encoder.try_prepare, image, exact, lazy
                )

        return check_prepared(await asyncio.gather(*map(prepare_one, images)))


def _check_pixels(images: Images) -> None:
    pixels = sum(count_pixels(image) for image in images if isinstance(image, bytes))
    if pixels > MAX_REQUEST_PIXELS:
        raise TooLargeError(
            f"{pixels:,} pixels are over the limit of {MAX_REQUEST_PIXELS:,} per request."
        )
