"""A model's own way from a picture to its input tensor."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, create_transform
from torch import Tensor, nn

from acclimate.errors import SettingError, first_line
from acclimate.options import check_choice

# Past this, scaling the short side up would make the long side huge, only to crop it away.
_MAX_ASPECT_RATIO = 16
_CHOICES = {
    "crop_mode": ("center", "squash", "border"),
    "interpolation": ("bilinear", "bicubic", "nearest", "lanczos"),
}


def trim_sliver(image: Image.Image) -> Image.Image:
    longest = _MAX_ASPECT_RATIO * min(image.size)
    if max(image.size) <= longest:
        return image
    left, top = (max(0, side - longest) // 2 for side in image.size)
    return image.crop((left, top, image.width - left, image.height - top))


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """timm's evaluation transform, in two halves: `crop`, then `normaliser`.

    The defaults are those of torchvision's ImageNet recipe.
    """

    size: tuple[int, int] = (224, 224)
    mean: tuple[float, ...] = IMAGENET_DEFAULT_MEAN
    std: tuple[float, ...] = IMAGENET_DEFAULT_STD
    crop_pct: float = 0.875
    crop_mode: str = "center"
    interpolation: str = "bilinear"

    def __post_init__(self) -> None:
        # Lists and a lone side are what people write, and a key must be hashable.
        object.__setattr__(self, "size", tuple(map(operator.index, np.broadcast_to(self.size, 2))))
        object.__setattr__(self, "mean", tuple(map(float, self.mean)))
        object.__setattr__(self, "std", tuple(map(float, self.std)))

    @classmethod
    def from_timm(cls, config: Mapping[str, Any]) -> Self:
        channels, height, width = config["input_size"]
        return cls(
            size=(height, width),
            mean=tuple(config["mean"][:channels]),
            std=tuple(config["std"][:channels]),
            crop_pct=config["crop_pct"],
            crop_mode=config["crop_mode"],
            interpolation=config["interpolation"],
        )

    def change(self, fields: Mapping[str, Any]) -> Self:
        """With these fields in the place of its own. One number stands for every channel."""
        for name in fields:
            check_choice("preprocessing field", name, asdict(self))
        for name, choices in _CHOICES.items():
            if name in fields:
                check_choice(name, fields[name], choices)
        try:
            given = {name: fields.get(name, getattr(self, name)) for name in ("mean", "std")}
            spread = {name: np.broadcast_to(each, len(self.mean)) for name, each in given.items()}
            changed = replace(self, **{**fields, **spread})
            if not all(
                0 < each < 10_000 for each in (*changed.size, *changed.std, changed.crop_pct)
            ):
                raise ValueError("size, std and crop_pct must be above 0 and under 10,000")
            changed.crop(Image.new("RGB", (8, 8)))
        except (TypeError, ValueError) as error:
            raise SettingError(
                f"The preprocessing cannot be used ({first_line(error)})."
            ) from error
        return changed

    def to_timm(self) -> dict[str, Any]:
        config = asdict(self)
        return {"input_size": (len(self.mean), *config.pop("size")), **config}

    @property
    def decoded_side(self) -> int:
        """With twice the pixels needed, a reduced decode is as good as a full one."""
        return 2 * int(max(self.size) / self.crop_pct)

    def crop(self, image: Image.Image) -> Tensor:
        """An RGB picture to uint8 [channels, height, width]."""
        image = trim_sliver(image) if self.crop_mode == "center" else image
        return self._transform(image.convert("L") if len(self.mean) == 1 else image)

    def normaliser(self) -> nn.Module:
        """A layer from uint8 [batch, channels, height, width] to the model's float32 input."""
        return _Normalise(self.mean, self.std)

    @cached_property
    def _transform(self) -> Callable[[Image.Image], Tensor]:
        transform: Callable[[Image.Image], Tensor] = create_transform(
            input_size=(len(self.mean), *self.size),
            mean=self.mean,
            std=self.std,
            crop_pct=self.crop_pct,
            crop_mode=self.crop_mode,
            interpolation=self.interpolation,
            normalize=False,
        )
        return transform


class _Normalise(nn.Module):
    def __init__(self, mean: tuple[float, ...], std: tuple[float, ...]) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.tensor(mean)[:, None, None])
        self.std = nn.Buffer(torch.tensor(std)[:, None, None])

    def forward(self, crops: Tensor) -> Tensor:
        return (crops.float() / 255 - self.mean) / self.std
