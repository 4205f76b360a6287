"""Converts to sRGB by a file's ICC profile. Like a viewer, it ignores one that cannot be used."""

import io
import itertools
from functools import lru_cache
from typing import Any

import numpy as np
import numpy.typing as npt
from PIL import Image, ImageCms

_SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
_COLOUR_MODES = {"1": "L", "L": "L", "LA": "L", "La": "L", "CMYK": "CMYK"}


def convert_to_srgb(image: Image.Image) -> Image.Image:
    """To the mode RGB, or RGBA if it has transparency."""
    profile, mode = image.info.get("icc_profile"), _COLOUR_MODES.get(image.mode, "RGB")
    transform = _build_transform(profile, mode) if isinstance(profile, bytes) else None
    if image.has_transparency_data:
        image = _convert(image, "RGBA")
        if transform:
            colours = transform.apply(image.convert(mode))
            return Image.merge("RGBA", [*colours.split(), image.getchannel("A")])
        return image
    return transform.apply(_convert(image, mode)) if transform else _convert(image, "RGB")


def convert_deep_to_srgb(
    colour: npt.NDArray[Any], white: int, profile: bytes
) -> npt.NDArray[np.uint8] | None:
    """[height, width, 1 or 3], before it is cut to 8 bits, which would band a linear file's
    shadows. None if there is nothing to convert.
    """
    is_grey = colour.shape[2] == 1
    if not _build_transform(profile, "L" if is_grey else "RGB"):
        return None
    import imagecodecs

    full = (np.minimum(colour, white) * np.float32(65535 / white)).round().astype(np.uint16)
    return imagecodecs.cms_transform(
        np.ascontiguousarray(full[..., 0] if is_grey else full),
        profile,
        _SRGB.tobytes(),
        colorspace="gray" if is_grey else "rgb",
        outcolorspace="rgb",
        outdtype=np.uint8,
    )


def _convert(image: Image.Image, mode: str) -> Image.Image:
    """Pillow's own would copy an image that is in that mode already."""
    return image if image.mode == mode else image.convert(mode)


@lru_cache(16)
def _build_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None also for the many profiles that are sRGB, whose pixels must stay as they are."""
    try:
        transform = ImageCms.buildTransform(
            ImageCms.ImageCmsProfile(io.BytesIO(profile)), _SRGB, mode, "RGB"
        )
    except OSError, ImageCms.PyCMSError:
        return None
    grid = np.array([list(itertools.product(range(0, 256, 17), repeat=3))], np.uint8)
    colours = Image.fromarray(grid).convert(mode)
    shift = np.asarray(transform.apply(colours), int) - np.asarray(colours.convert("RGB"))
    return transform if np.abs(shift).max() > 1 else None
