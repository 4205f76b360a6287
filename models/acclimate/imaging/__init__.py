"""Turns whatever a caller calls an image into upright 8-bit sRGB pixels. Free of torch."""

import hashlib
import io
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np
import numpy.typing as npt
from PIL import ExifTags, Image

from acclimate.errors import ImageError, first_line
from acclimate.imaging.colour import convert_to_srgb
from acclimate.imaging.formats import HAVE_OWN_READER, open_file
from acclimate.imaging.locations import is_remote
from acclimate.imaging.samples import Decoding, Samples
from acclimate.options import MAX_PIXELS

type Content = bytes | Image.Image | npt.NDArray[Any]
type ImageInput = Content | bytearray | BinaryIO | str | os.PathLike[str]

_DEFAULTS = Decoding()
_IS_REDUCED = "acclimate.is_reduced"
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode_image(
    image: ImageInput, decoding: Decoding = _DEFAULTS, *, min_side: int | None = None
) -> Image.Image:
    """With `min_side`, a large JPEG is decoded at a reduced scale that keeps that many pixels."""
    try:
        content = read_content(image)
        if not isinstance(content, bytes):
            return _finish(_read_pixels(content, decoding))
        file = open_file(content, min_side)
        picture = _finish(file.load(decoding))
        picture.info[_IS_REDUCED] = file.is_reduced
        return picture
    except ImageError, MemoryError:
        raise
    except Exception as error:  # On damaged files, decoders raise nearly every type.
        raise ImageError(f"cannot be read ({first_line(error)})") from error


def is_reduced(decoded: Image.Image) -> bool:
    return bool(decoded.info.get(_IS_REDUCED))


def read_content(image: ImageInput) -> Content:
    """A file's bytes, or the caller's own pixels."""
    if is_remote(image):
        try:
            return cast(Path, image).read_bytes()
        except Exception as error:  # Each protocol's library has errors of its own.
            raise ImageError(f"cannot be read ({type(error).__name__})") from error
    try:
        if isinstance(image, str | os.PathLike):
            return Path(image).read_bytes()
        found = image.read() if isinstance(image, io.IOBase) else image
        if isinstance(found, Image.Image) and (file := _find_unread_file(found)):
            file.seek(0)
            return file.read()
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", None) or first_line(error)
        raise ImageError(f"cannot be read ({why})") from error
    if isinstance(found, bytes | bytearray):
        return bytes(found)
    if isinstance(found, Image.Image | np.ndarray):
        return found
    raise ImageError(f"expected a path, bytes, PIL image or array, not {type(found).__name__}")


def encode_image(image: ImageInput) -> bytes:
    """A file's bytes as they are; pixels with no loss, in a format that is quick to read."""
    if isinstance(content := read_content(image), bytes):
        return content
    if (array := _find_deep_array(content)) is not None and array.dtype.str[1:] == "u2":
        # Only the server knows the bit depth.
        from acclimate.imaging.png import encode_png

        return encode_png(array)
    decode_image(content).save(encoded := io.BytesIO(), "BMP")
    return encoded.getvalue()


def as_batch(images: ImageInput | Iterable[ImageInput]) -> Iterable[ImageInput]:
    """Several images as they are, and one image as a list of one."""
    is_array = hasattr(images, "__array__") and getattr(images, "ndim", 0) in (2, 3)
    iterates_over_parts = isinstance(images, bytes | bytearray | str | io.IOBase)
    is_one = is_array or iterates_over_parts or not isinstance(images, Iterable)
    return cast(Iterable[ImageInput], [images] if is_one else images)


def count_pixels(data: bytes) -> int:
    """From the header alone. 0 for a file that `decode_image` refuses from its header."""
    try:
        return min(open_file(data, None).pixels, MAX_PIXELS)
    except Exception:
        return 0


def estimate_memory(content: Content, min_side: int | None) -> int:
    """The most bytes that decoding a file takes, from its header alone."""
    try:
        return open_file(content, min_side).estimate_memory() if isinstance(content, bytes) else 0
    except Exception:
        return 0


def identify_image(image: Image.Image) -> str:
    """An id that follows from the pixels, whatever file they came in."""
    digest = hashlib.sha256(repr(image.size).encode())
    digest.update(image.tobytes())
    return digest.hexdigest()[:32]


def _find_unread_file(image: Image.Image) -> BinaryIO | None:
    """The file behind a fresh `Image.open`, where Pillow alone could lose bits or a band."""
    is_unread = image.format in HAVE_OWN_READER and getattr(image, "tile", None)
    return getattr(image, "fp", None) if is_unread and image.tell() == 0 else None


def _find_deep_array(pixels: Image.Image | npt.NDArray[Any]) -> npt.NDArray[Any] | None:
    """None for what Pillow handles: 8 bits a channel."""
    if isinstance(pixels, Image.Image):
        return np.asarray(pixels) if pixels.mode[0] in "IF" else None
    has_channels = pixels.ndim >= 2 and pixels.shape[2:] in ((), (3,), (4,))
    if not has_channels or pixels.dtype.str[1:] not in ("u1", "u2"):
        raise ImageError(
            "an array must be uint8 or uint16 of shape (H, W, 3), "
            f"not {pixels.dtype} {pixels.shape}"
        )
    return pixels if pixels.itemsize > 1 else None


def _read_pixels(pixels: Image.Image | npt.NDArray[Any], decoding: Decoding) -> Image.Image:
    if 0 in (pixels.size if isinstance(pixels, Image.Image) else pixels.shape):
        raise ImageError("the image has no pixels")
    if (array := _find_deep_array(pixels)) is not None:
        original = pixels if isinstance(pixels, Image.Image) else None
        return Samples.interleaved(array, original).to_image(decoding)
    return pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)


def _finish(given: Image.Image) -> Image.Image:
    given.load()
    image = convert_to_srgb(given)
    if image.mode == "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    if (turn := _find_turn(given)) is not None:
        image = image.transpose(turn)
    if image is not given:
        # A second decoding must not turn or convert it again.
        image.info = {}
    return image


def _find_turn(image: Image.Image) -> Image.Transpose | None:
    """Pillow's `exif_transpose` also writes the EXIF block anew, and fails on any wrong tag."""
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # The block is junk, and the pixels are good all the same.
        return None
