"""Made-up pictures on which engines are calibrated and compared. No user has to bring any.

They are "dead leaves": overlapping shapes of every size, whose edges and spectrum are those of
photographs. Some are blurred, noisy, pale or drawn in lines, as drifted images are.
"""

import numpy as np
import torch
from PIL import Image, ImageChops, ImageDraw, ImageEnhance, ImageFilter, ImageOps
from torch import Tensor

from acclimate.imaging.preprocessing import Preprocessing

_SIDE = 256


def draw_sample(seed: int) -> Image.Image:
    rng = np.random.default_rng(seed)
    leaves = _draw_leaves(rng)
    match seed % 8:
        case 0:
            return ImageOps.invert(leaves.convert("L").filter(ImageFilter.FIND_EDGES)).convert(
                "RGB"
            )
        case 1:
            return leaves
        case 2:
            return leaves.filter(ImageFilter.GaussianBlur(rng.uniform(2, 5)))
        case 3:
            return _add_grain(leaves, rng, _SIDE, rng.uniform(20, 60))
        case 4:
            leaves = ImageEnhance.Contrast(leaves).enhance(rng.uniform(0.2, 0.6))
    for cells in (4, 16, 64, _SIDE):
        leaves = _add_grain(leaves, rng, cells, rng.uniform(0, 24))
    return leaves.filter(ImageFilter.GaussianBlur(rng.uniform(0, 1)))


def _draw_leaves(rng: np.random.Generator) -> Image.Image:
    palette = rng.uniform(0, 255, (8, 1)) + rng.normal(0, rng.uniform(10, 70), (8, 3))
    picture = Image.new("RGB", (_SIDE, _SIDE), tuple(palette[0].clip(0, 255).astype(int)))
    draw = ImageDraw.Draw(picture)
    for radius in np.sort(4 + 8 * rng.pareto(1.2, rng.integers(10, 300)).clip(0, 12))[::-1]:
        fill = tuple((rng.choice(palette) + rng.normal(0, 12)).clip(0, 255).astype(int))
        centre = rng.uniform(0, _SIDE, 2)
        reach = radius * rng.uniform(0.2, 1.5, 2)
        if rng.random() < 0.5:
            draw.ellipse([*(centre - reach), *(centre + reach)], fill)
        else:
            draw.polygon((centre + reach * rng.normal(size=(4, 2))).flatten().tolist(), fill)
    return picture


def _add_grain(
    picture: Image.Image, rng: np.random.Generator, cells: int, strength: float
) -> Image.Image:
    grain = rng.normal(128, strength, (cells, cells, 3)).clip(0, 255).astype(np.uint8)
    smooth = Image.fromarray(grain).resize(picture.size, Image.Resampling.BICUBIC)
    return ImageChops.add(picture, smooth, offset=-128)


def draw_calibration_crops(preprocessing: Preprocessing, count: int = 32) -> Tensor:
    return torch.stack([preprocessing.crop(draw_sample(seed)) for seed in range(count)])


def draw_check_crops(preprocessing: Preprocessing) -> Tensor:
    """Other pictures than those of the calibration."""
    return torch.stack([preprocessing.crop(draw_sample(seed)) for seed in range(1000, 1024)])
