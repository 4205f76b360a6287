"""Turns whatever a caller calls an image into upright 8-bit RGB pixels."""

import hashlib
import io
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, TypeAlias, cast

import numpy as np
import numpy.typing as npt
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from acclimate.errors import ImageError, first_line

ImageInput: TypeAlias = (
    bytes | bytearray | BinaryIO | str | os.PathLike[str] | Image.Image | npt.NDArray[np.uint8]
)

MAX_PIXELS = 80_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF")
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".heic", ".heif", ".gif", ".bmp"}
    | {".tif", ".tiff"}
)


def decode_image(image: ImageInput, *, min_side: int | None = None) -> Image.Image:
    """With `min_side`, a large JPEG is decoded at a reduced scale that keeps that many pixels."""
    try:
        return _to_rgb(_open(image, min_side))
    except UnidentifiedImageError:
        raise ImageError("not a JPEG, PNG, WebP, AVIF, HEIC, GIF, BMP or TIFF image") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ImageError(f"more than the limit of {MAX_PIXELS:,} pixels") from None
    except (ImageError, MemoryError):
        raise
    except Exception as error:  # On damaged files, Pillow's plugins raise nearly every type.
        raise ImageError(f"cannot be read ({first_line(error)})") from error


def encode_image(image: ImageInput) -> bytes:
    """A file's bytes as they are; pixels with no loss, in the format that is quickest to read."""
    if isinstance(image, Image.Image | np.ndarray):
        decode_image(image).save(encoded := io.BytesIO(), "BMP")
        return encoded.getvalue()
    try:
        return bytes(_read(image))
    except OSError as error:
        raise ImageError(f"cannot be read ({error.strerror})") from error


def as_batch(images: ImageInput | Iterable[ImageInput]) -> Iterable[ImageInput]:
    """Several images as they are, and one image as a list of one."""
    is_array = hasattr(images, "__array__") and getattr(images, "ndim", 0) in (2, 3)
    iterates_over_parts = isinstance(images, bytes | bytearray | str | io.IOBase)
    is_one = is_array or iterates_over_parts or not isinstance(images, Iterable)
    return cast(Iterable[ImageInput], [images] if is_one else images)


def count_pixels(data: bytes) -> int:
    """From the header alone. 0 for a file that `decode_image` refuses from its header."""
    try:
        return math.prod(_open(data, None).size)
    except Exception:
        return 0


def identify_image(image: Image.Image) -> str:
    """An id that follows from the pixels, whatever file they came in."""
    digest = hashlib.sha256(repr(image.size).encode())
    digest.update(image.tobytes())
    return digest.hexdigest()[:32]


def _open(image: ImageInput, min_side: int | None) -> Image.Image:
    if isinstance(image, Image.Image):
        return image
    if isinstance(image, np.ndarray):
        if image.dtype != np.uint8 or image.shape[2:] not in ((), (3,), (4,)) or image.ndim < 2:
            raise ImageError(
                f"an array must be uint8 of shape (H, W, 3), not {image.dtype} {image.shape}"
            )
        return Image.fromarray(image)
    data = _read(image)
    if not data:
        raise ImageError("the file is empty")
    opened = Image.open(io.BytesIO(data), formats=_formats_for(data))
    if opened.width * opened.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if min_side:
        opened.draft("RGB", (min_side, min_side))
    return opened


def _read(image: object) -> bytes | bytearray:
    if isinstance(image, str | os.PathLike):
        image = Path(image).read_bytes()
    elif isinstance(image, io.IOBase):
        image = image.read()
    if not isinstance(image, bytes | bytearray):
        raise ImageError(f"expected a path, bytes, PIL image or array, not {type(image).__name__}")
    return image


def _formats_for(data: bytes | bytearray) -> tuple[str, ...]:
    if data[4:8] != b"ftyp":
        return FORMATS
    # Imported late, since it is slow to load and few files need it.
    import pillow_heif

    pillow_heif.register_heif_opener()
    return (*FORMATS, "HEIF")


def _to_rgb(image: Image.Image) -> Image.Image:
    if 0 in image.size:
        raise ImageError("the image has no pixels")
    image.load()
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode in ("I", "F"):
        raise ImageError("32-bit pixels have no fixed range: save the image with 8 or 16 bits")
    if image.mode.startswith("I;16"):
        # Pillow's own conversion clips 16-bit grey to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
