"""JPEG 2000. Pillow hides a file's depth, and keeps only the top byte of deep colour."""

from typing import Any

import imagecodecs
import openjpeg
from PIL import Image

from acclimate.errors import ImageError
from acclimate.imaging.image_file import ImageFile, check_pixels
from acclimate.imaging.samples import Decoding, Samples, choose_bands
from acclimate.options import MAX_PIXELS

# The decoder holds each one as 32 bits.
_MAX_SAMPLES = 4 * MAX_PIXELS


class Jpeg2000File(ImageFile):
    def read_header(self) -> int:
        self._header: dict[str, Any] = openjpeg.get_parameters(self.data)
        pixels = check_pixels(self._header["rows"] * self._header["columns"])
        self.sample_bytes = 2 * (samples := pixels * self._header["samples_per_pixel"])
        if samples > _MAX_SAMPLES:
            raise ImageError(f"its bands hold more than the limit of {_MAX_SAMPLES:,} values")
        return pixels

    def load(self, decoding: Decoding) -> Image.Image:
        bands, bits = self._header["samples_per_pixel"], self._header["precision"]
        if bands <= 4:
            super().read_header()
            if self.image.mode == "CMYK":
                return self.image
        # It applies the file's ICC profile itself.
        array = imagecodecs.jpeg2k_decode(self.data, planar=False)
        if bands > 4 or (bands > 1 and decoding.bands):
            array = choose_bands(array, decoding.bands)
        white = 2**bits - 1 if bits < 16 and not self._header["is_signed"] else None
        return Samples.interleaved(array, white=white, may_be_a_band=True).to_image(decoding)
