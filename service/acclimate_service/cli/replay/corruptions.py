"""Simulated drift: the ImageNet-C corruptions, and a plain noise and blur."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

from acclimate.errors import SettingError, first_line
from acclimate.options import check_choice

IMAGENET_C = (
    *("gaussian_noise", "shot_noise", "impulse_noise", "speckle_noise"),
    *("defocus_blur", "glass_blur", "motion_blur", "zoom_blur", "gaussian_blur"),
    *("snow", "frost", "fog", "spatter"),
    *("brightness", "contrast", "saturate", "elastic_transform", "pixelate", "jpeg_compression"),
)
CORRUPTIONS = ("none", "noise", "blur", *IMAGENET_C)
SEVERITY = 3

# Severities are calibrated in pixels, for images about as large as a model's input.
LARGEST_SIDE = 256
_SMALLEST_SIDE = 32
_NOISE_SIGMAS = (0.08, 0.12, 0.18, 0.26, 0.38)
_BLUR_RADII = (1, 2, 4, 6, 8)
_TAKE_A_SEED = ("impulse_noise", "glass_blur")
_global_generator = threading.Lock()


def check_corruptions(names: Sequence[str]) -> None:
    for name in names:
        if check_choice("corruption", name, CORRUPTIONS) in IMAGENET_C:
            _load_imagenet_c()


def corrupt(image: Image.Image, name: str, severity: int, seed: int) -> Image.Image:
    """The same arguments always give the same pixels."""
    if name == "none":
        return image
    scale = np.clip(min(image.size), _SMALLEST_SIDE, LARGEST_SIDE) / min(image.size)
    image = image.resize((round(image.width * scale), round(image.height * scale)))
    if name == "blur":
        return image.filter(ImageFilter.GaussianBlur(_BLUR_RADII[severity - 1]))
    pixels = np.array(image)
    if name == "noise":
        noise = np.random.default_rng(seed).standard_normal(pixels.shape, dtype=np.float32)
        noisy = pixels + 255 * _NOISE_SIGMAS[severity - 1] * noise
        return Image.fromarray(noisy.clip(0, 255).round().astype(np.uint8))
    options = {"seed": seed} if name in _TAKE_A_SEED else {}
    with _global_generator:
        np.random.seed(seed)
        return Image.fromarray(_load_imagenet_c()(pixels, severity, name, **options))


def _load_imagenet_c() -> Callable[..., Any]:
    try:
        import imagecorruptions
    except ImportError as error:
        raise SettingError(
            f"The ImageNet-C corruptions cannot be loaded ({first_line(error)}): "
            "run `pip install imagecorruptions-imaug`, and `apt install libgl1 libglib2.0-0` "
            "on a Linux machine with no desktop."
        ) from error
    corrupt_pixels: Callable[..., Any] = imagecorruptions.corrupt
    return corrupt_pixels
