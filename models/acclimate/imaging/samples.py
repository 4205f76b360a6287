"""From a file's raw numbers to 8 bits a channel, with no guess at their range or their bands."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import numpy.typing as npt
from PIL import Image

from acclimate.errors import ImageError, SettingError
from acclimate.imaging.colour import convert_deep_to_srgb

Array = npt.NDArray[Any]

WHITE_16 = 2**16 - 1
# Cameras have up to 14 bits, so only a value from here up shows that a file uses all 16.
_NEEDS_16_BITS = 2**14
# A cut-out is translucent at its edges. Past this share of the pixels, the band may be a colour.
_MOST_TRANSLUCENT = 0.25
# With no alpha this high, nothing of the picture would be left.
_FAINTEST = 64
_HOT_PIXELS = 0.001
_KINDS = {"u": "unsigned", "i": "signed", "f": "floating-point"}


@dataclass(frozen=True)
class Decoding:
    """What the user says about files that do not say it themselves."""

    bit_depth: int | None = None
    bands: Sequence[int] | None = None
    """Counted from 1: red, green and blue, or one for grey."""

    def __post_init__(self) -> None:
        if self.bit_depth is not None:
            if self.bit_depth not in range(8, 17):
                raise SettingError(f"bit_depth must be from 8 to 16, not {self.bit_depth!r}.")
            object.__setattr__(self, "bit_depth", int(self.bit_depth))
        if self.bands is not None:
            try:
                bands = list(map(operator.index, self.bands))
            except TypeError:
                bands = []
            if len(bands) not in (1, 3) or min(bands) < 1:
                raise SettingError(
                    f"bands must be one or three numbers, counted from 1, not {self.bands!r}."
                )
            object.__setattr__(self, "bands", bands)


@dataclass(frozen=True)
class Samples:
    colour: Array
    """[height, width, 1 or 3]"""
    alpha: Array | None = None
    """[height, width]"""
    white: int | None = None
    """The value of white, where the file's format fixes it."""
    significant_bits: int | None = None
    """A note in a 16-bit file. The values may have been scaled up to 16 bits, or not."""
    is_inverted: bool = False
    is_premultiplied: bool = False
    may_be_a_band: bool = False
    """Whether the format is one in which a fourth colour is often tagged as alpha."""
    info: dict[Any, Any] | None = None
    """As Pillow's, for the orientation and the ICC profile."""

    @classmethod
    def interleaved(cls, array: Array, original: Image.Image | None = None, **facts: Any) -> Self:
        """Of grey or RGB, each with alpha or without."""
        array = np.atleast_3d(array)
        colours = 3 if array.shape[2] > 2 else 1
        alpha = array[..., colours] if array.shape[2] > colours else None
        info: dict[str, Any] = {"info": original.info} if original else {}
        return cls(array[..., :colours], alpha, **info | facts)

    def to_image(self, decoding: Decoding) -> Image.Image:
        white, info = self._find_white(decoding.bit_depth), dict(self.info or {})
        info.pop("transparency", None)
        colour = white - np.minimum(self.colour, white) if self.is_inverted else self.colour
        converted = None
        if white > 255 and (profile := info.pop("icc_profile", None)):
            converted = convert_deep_to_srgb(colour, white, profile)
        layers = [_scale(colour, white) if converted is None else converted]
        if self.alpha is not None:
            layers.append(self._scale_alpha(self.alpha, white))
        pixels = np.ascontiguousarray(np.dstack(layers) if len(layers) > 1 else layers[0])
        mode = ["L", "LA", "RGB", "RGBA"][pixels.shape[2] - 1]
        stored = mode.replace("A", "a") if self.is_premultiplied else mode
        image = Image.frombytes(stored, pixels.shape[1::-1], pixels.data)
        image = image if stored == mode else image.convert(mode)
        image.info = info
        return image

    def _find_white(self, bit_depth: int | None) -> int:
        kind, bits = self.colour.dtype.kind, 8 * self.colour.itemsize
        words = f"{bits}-bit {_KINDS.get(kind, 'complex')}"
        is_negative = kind == "i" and (bits == 8 or self.colour.min() < 0)
        if kind not in "ui" or is_negative or (bits > 16 and self.colour.max() > WHITE_16):
            raise ImageError(
                f"its pixels are {words} numbers, which have no fixed black and white: "
                "save it as unsigned 8 or 16 bits"
            )
        if self.white or bits == 8:
            return self.white or 255
        is_plain = (kind, bits) == ("u", 16)
        if is_plain and (noted := self._follow_note()):
            return noted
        if bit_depth and not self._reaches(1 << bit_depth):
            return (1 << bit_depth) - 1
        if bit_depth:
            raise ImageError(
                f"its values reach {self.colour.max():,}, which is more than --bit-depth "
                f"{bit_depth} allows: give their depth in the file (16 if they were scaled up)"
            )
        # Pure black and white are the same at any depth.
        if is_plain and (self._reaches(_NEEDS_16_BITS) or not (self.colour % WHITE_16).any()):
            return WHITE_16
        raise ImageError(
            f"its {words} values leave the top bits unused, and the file does not say what white "
            "is: give the camera's bit depth, as in --bit-depth 12 (bit_depth=12 in Python)"
        )

    def _reaches(self, level: int) -> bool:
        """Apart from a few hot pixels, and from the largest value, which can mark a bad one."""
        count = np.count_nonzero((self.colour >= level) & (self.colour != WHITE_16))
        return bool(count > _HOT_PIXELS * self.colour.size)

    def _follow_note(self) -> int | None:
        bits = self.significant_bits
        if not bits or not 8 <= bits < 16:
            return None
        white, values = (1 << bits) - 1, self.colour[:: 1 + len(self.colour) // 64].astype(int)
        levels = values >> (16 - bits)
        is_shifted = (values == levels << (16 - bits)).all()
        if is_shifted or (abs(values - levels * WHITE_16 / white) < 1.5).all():
            # A picture that is dark enough could be unscaled all the same.
            return WHITE_16 if self.colour.max() > white else None
        return None if self._reaches(white + 1) else white

    def _scale_alpha(self, alpha: Array, white: int) -> Array:
        # Some tools write 8-bit alpha beside deeper colours, and some 16-bit.
        most = int(alpha.max())
        scaled = _scale(alpha, 255 if most == 255 else white if most <= white else WHITE_16)
        if not self.may_be_a_band:
            return scaled
        translucent = ((scaled > 0) & (scaled < 255)).mean()
        if scaled.max() < _FAINTEST or (translucent > _MOST_TRANSLUCENT and np.ptp(scaled)):
            shown = "1,2,3" if self.colour.shape[2] == 3 else "1"
            raise ImageError(
                "its last band is tagged as alpha (transparency), but looks like something else, "
                f"such as infrared: choose the bands with --bands {shown}, or flatten the image"
            )
        return scaled


def choose_bands(array: Array, bands: Sequence[int] | None) -> Array:
    """Of [height, width, bands], where the file does not say that they are grey or RGB."""
    count = array.shape[2]
    if not bands:
        raise ImageError(
            f"it has {count} bands, and does not say which are red, green and blue: "
            f"choose them, as in --bands {'1,2,3' if count > 2 else '1'}"
        )
    if max(bands) > count:
        raise ImageError(f"it has {count} bands, but --bands asks for band {max(bands)}")
    return array[..., [band - 1 for band in bands]]


def _scale(values: Array, white: int) -> Array:
    if white == 255 and values.dtype == np.uint8:
        return values
    clipped = np.minimum(values, white)
    if white >= 255 and not white & (white + 1):
        return (clipped >> (white.bit_length() - 8)).astype(np.uint8)
    return (clipped * np.float32(255 / white)).round().astype(np.uint8)
