"""A model's own way from a picture to its input tensor."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import torch
from PIL import Image
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, create_transform
from torch import Tensor, nn
from torchvision.transforms import v2

from acclimate.errors import SettingError, first_line
from acclimate.options import MAX_PIXELS, check_choice

# Past this, scaling the short side up would make the long side huge, only to crop it away.
_MAX_ASPECT_RATIO = 16
_OPENCV = "opencv"
"""Bilinear with no antialiasing, as `cv2.resize` and `tf.image.resize` are."""
_CHOICES = {
    "crop_mode": ("center", "squash", "border"),
    "interpolation": ("bilinear", "bicubic", "nearest", "lanczos", "box", "hamming", _OPENCV),
    "channel_order": ("rgb", "bgr"),
}
_MAX_SIDE = 10_000
# Over 1, a border is added: some of timm's models take 1.15.
_CROP_PCT = (0.1, 2)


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
    channel_order: str = "rgb"
    """The model's. `mean` and `std` are in that order too."""

    def __post_init__(self) -> None:
        try:
            # Lists, lone numbers and 224.0 are what people write, and a key must be hashable.
            size = _as_numbers("size", self.size)
            mean, std = (_as_numbers(name, getattr(self, name)) for name in ("mean", "std"))
            channels = mean.size if mean.ndim else std.size if std.ndim else 3
            mean, std = np.broadcast_to(mean, channels), np.broadcast_to(std, channels)
            crop_pct = float(_as_numbers("crop_pct", self.crop_pct))
        except (TypeError, ValueError) as error:
            raise _refuse(first_line(error)) from error
        if size.size not in (1, 2):
            raise _refuse("size is one side, or the height and width")
        if any(not 0 < side < _MAX_SIDE or side % 1 for side in size.flat):
            raise _refuse(f"size is in whole pixels, above 0 and under {_MAX_SIDE:,}")
        if not _CROP_PCT[0] <= crop_pct <= _CROP_PCT[1]:
            raise _refuse(
                f"crop_pct is {crop_pct:g}, but its scale is 0 to 1: write 87.5% as 0.875"
            )
        object.__setattr__(self, "size", tuple(map(int, np.broadcast_to(size, 2))))
        object.__setattr__(self, "mean", tuple(mean.tolist()))
        object.__setattr__(self, "std", tuple(std.tolist()))
        self.check_values()

    def check_values(self) -> None:
        for name, choices in _CHOICES.items():
            check_choice(name, getattr(self, name), choices)
        if (self.interpolation, self.crop_mode) == (_OPENCV, "border"):
            raise _refuse("the interpolation opencv goes with the crop_mode center or squash")
        if not all(each > 0 for each in self.std):
            raise _refuse("std must be a number above 0")
        for name, values in (("mean", self.mean), ("std", self.std)):
            if wrong := [each for each in values if not 0 <= each <= 1]:
                raise _refuse(
                    f"{name} has {wrong[0]:g}, but it is for pixels on the scale of 0 to 1: "
                    "divide a mean and std for the scale of 0 to 255 by 255"
                )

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
        try:
            given = {name: fields.get(name, getattr(self, name)) for name in ("mean", "std")}
            spread = {name: np.broadcast_to(each, len(self.mean)) for name, each in given.items()}
        except ValueError:
            raise _refuse(f"give one mean and std, or {len(self.mean)} of each") from None
        return replace(self, **{**fields, **spread})

    def describe(self) -> dict[str, Any]:
        """As JSON would give it back. The usual order of the channels goes without saying."""
        fields = dict(json.loads(json.dumps(asdict(self))))
        return {name: value for name, value in fields.items() if value != "rgb"}

    def to_timm(self) -> dict[str, Any]:
        config = asdict(self)
        del config["channel_order"]
        return {"input_size": (len(self.mean), *config.pop("size")), **config}

    @property
    def is_timms(self) -> bool:
        """Whether a timm config can state it."""
        return self.channel_order == "rgb" and self.interpolation != _OPENCV

    @property
    def decoded_side(self) -> int:
        """With twice the pixels needed, a reduced decode is as good as a full one."""
        if self.interpolation == _OPENCV:
            # A reduced decode would smooth what the model was trained to see unsmoothed.
            return MAX_PIXELS
        return 2 * int(max(self.size) / self.crop_pct)

    def crop(self, image: Image.Image) -> Tensor:
        """An RGB picture to uint8 [channels, height, width]."""
        image = trim_sliver(image) if self.crop_mode == "center" else image
        crop = self._transform(image.convert("L") if len(self.mean) == 1 else image)
        return crop.flip(0) if self.channel_order == "bgr" else crop

    def normaliser(self) -> nn.Module:
        """A layer from uint8 [batch, channels, height, width] to the model's float32 input."""
        return _Normalise(self.mean, self.std)

    @cached_property
    def _transform(self) -> Callable[[Image.Image], Tensor]:
        transform: Callable[[Image.Image], Tensor]
        if self.interpolation == _OPENCV:
            scaled = [int(side / self.crop_pct) for side in self.size]
            resize = v2.Resize(
                scaled if self.crop_mode == "squash" else max(scaled), antialias=False
            )
            transform = v2.Compose([v2.PILToTensor(), resize, v2.CenterCrop(self.size)])
            return transform
        transform = create_transform(
            input_size=(len(self.mean), *self.size),
            mean=self.mean,
            std=self.std,
            crop_pct=self.crop_pct,
            crop_mode=self.crop_mode,
            interpolation=self.interpolation,
            normalize=False,
        )
        return transform


def _as_numbers(name: str, value: object) -> npt.NDArray[np.float64]:
    if (array := np.asarray(value)).dtype.kind not in "iuf" or array.ndim > 1:
        raise ValueError(f"{name} must be a number or a list of numbers")
    return array.astype(np.float64)


def _refuse(cause: str) -> SettingError:
    return SettingError(f"The preprocessing cannot be used ({cause}).")


class _Normalise(nn.Module):
    def __init__(self, mean: tuple[float, ...], std: tuple[float, ...]) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.tensor(mean)[:, None, None])
        self.std = nn.Buffer(torch.tensor(std)[:, None, None])

    def forward(self, crops: Tensor) -> Tensor:
        return (crops.float() / 255 - self.mean) / self.std
