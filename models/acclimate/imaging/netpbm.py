"""PBM, PGM and PPM. Pillow reads the header; of deep colour it would keep only the top byte."""

import numpy as np
from PIL import Image

from acclimate.imaging.image_file import ImageFile
from acclimate.imaging.samples import WHITE_16, Decoding, Samples

_MAXVAL_OF_MODE = {"L": 255, "RGB": 255, "I": WHITE_16}


class NetpbmFile(ImageFile):
    def read_header(self) -> int:
        pixels = super().read_header()
        self.sample_bytes = min(len(self.data), 8 * pixels)
        return pixels

    def load(self, decoding: Decoding) -> Image.Image:
        image = self.image
        if image.mode == "F":
            return Samples.interleaved(np.asarray(image)).to_image(decoding)
        if image.mode not in _MAXVAL_OF_MODE:
            return image
        ((codec, _, offset, arguments),) = image.tile  # type: ignore[attr-defined]
        maxval = _MAXVAL_OF_MODE[image.mode] if codec == "raw" else arguments[-1]
        dtype, count = np.dtype("u1" if maxval < 256 else "u2"), self.pixels * len(image.getbands())
        if codec == "ppm_plain":
            values = np.fromstring(self.data[offset:], dtype, sep=" ")[:count]
        else:
            values = np.frombuffer(self.data, dtype.newbyteorder(">"), count, offset)
        # Many writers put 65535 for any 16-bit array.
        white = maxval if maxval < WHITE_16 else None
        array = values.reshape(image.height, image.width, len(image.getbands()))
        return Samples.interleaved(array, white=white).to_image(decoding)
