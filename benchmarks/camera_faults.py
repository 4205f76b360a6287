"""What goes wrong with a camera in a factory, a lab or an aircraft."""

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

# On pixels from 0 to 1.
_OF_PIXELS: dict[str, Callable[[Any, np.random.Generator], Any]] = {
    "dim": lambda x, rng: 0.6 * x**1.5 + rng.normal(0, 0.015, (*x.shape[:2], 1)),
    "cast": lambda x, _: x * (1.15, 0.95, 0.65),
    "haze": lambda x, _: 0.5 * x + 0.39,
}
FAULTS = (*_OF_PIXELS, "defocus")


def apply_fault(image: Image.Image, name: str, seed: int) -> Image.Image:
    if name == "defocus":
        return image.filter(ImageFilter.GaussianBlur(min(image.size) / 110))
    pixels = _OF_PIXELS[name](np.asarray(image) / 255, np.random.default_rng(seed))
    return Image.fromarray((255 * pixels).clip(0, 255).round().astype(np.uint8))
