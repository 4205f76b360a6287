"""TIFF. tifffile finds the picture and reads grey and RGB; Pillow reads other colour models."""

import io
import math
from itertools import islice
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile
from PIL import ExifTags, Image
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from acclimate.errors import ImageError
from acclimate.imaging.image_file import ImageFile, check_pixels
from acclimate.imaging.samples import Array, Decoding, Samples, choose_bands
from acclimate.options import MAX_PIXELS

_COLOURS = {PHOTOMETRIC.MINISWHITE: 1, PHOTOMETRIC.MINISBLACK: 1, PHOTOMETRIC.RGB: 3}
_ALPHAS = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_PAGES_SEARCHED = 16
# A page this large is a picture in its own right, whatever follows it.
_THUMBNAIL_PIXELS = 300 * 300
# As much as the largest picture of 16-bit RGBA.
_MAX_BYTES = 8 * MAX_PIXELS


class TiffFile(ImageFile):
    def read_header(self) -> int:
        # Or an OME-TIFF could have other files on this machine read.
        self._file = tifffile.TiffFile(io.BytesIO(self.data), _multifile=False)
        self._page = page = _find_picture(self._file)
        pixels = check_pixels(_count_pixels(page))
        self.sample_bytes = max(page.size, math.prod(page.chunks)) * page.dtype.itemsize
        if self.sample_bytes > _MAX_BYTES:
            raise ImageError(f"its bands hold more than the limit of {_MAX_BYTES:,} bytes")
        return pixels

    def load(self, decoding: Decoding) -> Image.Image:
        with self._file:
            page = self._page
            self._check_is_whole()
            if page.photometric in _COLOURS and page.bitspersample >= 8:
                return self._read_samples(decoding).to_image(decoding)
            if page.is_subifd or page.photometric in (PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW):
                raise ImageError("a camera's raw file: develop it to a JPEG or a plain TIFF")
            image = self.plugin(io.BytesIO(self.data), "")
            image.seek(page.index)
            if decoding.bands and image.mode == "RGB":
                chosen = choose_bands(np.asarray(image), decoding.bands)
                return Samples.interleaved(chosen).to_image(decoding)
            return image

    def _check_is_whole(self) -> None:
        """Microscopes and array libraries put each band on a page of its own."""
        file = self._file
        if file.is_imagej or file.is_ome or file.is_shaped:
            series = file.series[0]
            # Q is an axis of unknown meaning.
            stacked = [n for axis, n in zip(series.axes, series.shape, strict=True) if axis in "CQ"]
            is_grey = series.keyframe == self._page and self._page.samplesperpixel == 1
            if is_grey and math.prod(stacked) > 1:
                raise ImageError(
                    f"a stack of shape {series.shape}, with its channels on separate pages: "
                    "save the ones that the model takes as one grey or RGB image"
                )

    def _read_samples(self, decoding: Decoding) -> Samples:
        page, colours = self._page, _COLOURS[self._page.photometric]
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        array: Array = np.moveaxis(planes, 0, -1).reshape(page.imagelength, page.imagewidth, -1)
        extras = page.extrasamples if array.shape[2] > colours else ()
        # OpenCV writes RGBA with no word on its last band.
        is_tagged = extras[0] in _ALPHAS if extras else colours == 3
        has_alpha = array.shape[2] == colours + 1 and is_tagged
        if array.shape[2] > 1 and (decoding.bands or (colours == 1 and not has_alpha)):
            array = choose_bands(array, decoding.bands)
        else:
            array = array[..., : colours + has_alpha]
        (exif := Image.Exif())[ExifTags.Base.Orientation] = page.tags.valueof("Orientation", 1)
        return Samples.interleaved(
            array,
            white=self._find_white(array),
            significant_bits=self._read_significant_bits(),
            is_inverted=page.photometric == PHOTOMETRIC.MINISWHITE,
            is_premultiplied=EXTRASAMPLE.ASSOCALPHA in extras,
            may_be_a_band=True,
            info={"exif": exif.tobytes(), "icc_profile": page.iccprofile},
        )

    def _find_white(self, array: Array) -> int | None:
        page = self._page
        if page.bitspersample % 8:
            return int(2**page.bitspersample - 1)
        for tag in ("MaxSampleValue", "SMaxSampleValue"):
            stated = float(np.max(page.tags.valueof(tag, 0)))
            # Any other value is that of the brightest pixel, or a writer's default.
            if array.itemsize == 2 and stated in (2**bits - 1 for bits in range(8, 16)):
                return int(stated) if array.max() <= stated else None
        return None

    def _read_significant_bits(self) -> int | None:
        if not self._file.is_ome:
            return None
        pixels = ElementTree.fromstring(self._file.ome_metadata or "").find(".//{*}Pixels")
        return None if pixels is None else int(pixels.get("SignificantBits", 0))


def _find_picture(file: tifffile.TiffFile) -> Any:
    """The first page that is no thumbnail, whether or not it is marked as one."""
    pages: list[Any] = list(islice(file.pages, _PAGES_SEARCHED))
    if not pages:
        raise ValueError("it has no page")
    if pages[0].is_reduced:
        pages += islice(pages[0].pages or (), _PAGES_SEARCHED)
    pages = [page for page in pages if not (page.is_reduced or page.is_mask)] or pages
    most = max(map(_count_pixels, pages))
    return next(page for page in pages if _count_pixels(page) >= min(most / 2, _THUMBNAIL_PIXELS))


def _count_pixels(page: Any) -> int:
    return int(page.imagelength * page.imagewidth)
