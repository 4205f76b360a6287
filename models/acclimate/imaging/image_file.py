"""An image file whose header has been read. Formats that need more than Pillow subclass it."""

import contextlib
import io
import math
import threading
from collections.abc import Callable, Iterator

import numpy as np
from PIL import Image

from acclimate.errors import ImageError
from acclimate.imaging.samples import WHITE_16, Decoding, Samples
from acclimate.options import MAX_PIXELS

# A JPEG can be decoded at a half, a quarter or an eighth of its sides.
MAX_JPEG_PIXELS = 4 * MAX_PIXELS

# A plugin of Pillow's, called directly: `Image.open` hides why one fails.
type Plugin = Callable[[io.BytesIO, str], Image.Image]
OVER_PILLOWS_LIMIT = (Image.DecompressionBombError, Image.DecompressionBombWarning)
# Bounds on the copies that decoding makes. `python -m benchmarks.faults decoding` checks them.
_BYTES_PER_PIXEL, _COPIES_OF_SAMPLES = 24, 4
_lifting = threading.Lock()


def check_pixels(pixels: int, limit: int = MAX_PIXELS) -> int:
    if not pixels:
        raise ImageError("the image has no pixels")
    if pixels > limit:
        raise ImageError(f"more than the limit of {limit:,} pixels")
    return pixels


class ImageFile:
    is_reduced = False
    sample_bytes = 0
    """Of the raw numbers, where a decoder holds them beside the 8-bit picture."""

    def __init__(self, data: bytes, plugin: Plugin) -> None:
        self.data, self.plugin = data, plugin
        self.pixels = self.read_header()

    def read_header(self) -> int:
        """Returns the number of pixels, once it is known to be within the limit."""
        self.image = self.plugin(io.BytesIO(self.data), "")
        return check_pixels(math.prod(self.image.size))

    def estimate_memory(self) -> int:
        """The most bytes that it takes on its way to a crop."""
        pixels = math.prod(self.image.size) if self.is_reduced else self.pixels
        return _BYTES_PER_PIXEL * pixels + _COPIES_OF_SAMPLES * self.sample_bytes

    def reduce(self, min_side: int | None) -> None:
        """Arranges a cheaper decoding that keeps this many pixels a side, if the format has one."""

    def load(self, decoding: Decoding) -> Image.Image:
        """With 8 bits a channel. Its orientation, profile and transparency are yet to apply."""
        if self.image.mode.startswith("I;16"):
            # Deep grey HEIC, which its decoder has scaled up.
            pixels = np.asarray(self.image)
            return Samples.interleaved(pixels, self.image, white=WHITE_16).to_image(decoding)
        return self.image


class JpegFile(ImageFile):
    def read_header(self) -> int:
        try:
            self.image = self.plugin(io.BytesIO(self.data), "")
        except OVER_PILLOWS_LIMIT:
            with _lift_pillows_limit():
                self.image = self.plugin(io.BytesIO(self.data), "")
        return check_pixels(math.prod(self.image.size), MAX_JPEG_PIXELS)

    def reduce(self, min_side: int | None) -> None:
        size = self.image.size
        # A progressive file's coefficients are all held at once, at any scale.
        self.sample_bytes = 2 * self.pixels if self.image.info.get("progressive") else 0
        side = min(min_side or math.inf, min(size) // (1 if self.pixels <= MAX_PIXELS else 2))
        if 2 * side <= min(size):
            self.image.draft("RGB", (int(side), int(side)))
            self.is_reduced = self.image.size != size


@contextlib.contextmanager
def _lift_pillows_limit() -> Iterator[None]:
    """It is a global that guards the caller's own code too, so only while one header is read."""
    with _lifting:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = limit
