"""Resizes and crops a batch of pictures of any sizes on the device, as two matrix products."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import numpy.typing as npt
import torch
from PIL import Image
from torch import Tensor

from acclimate.imaging.preprocessing import Preprocessing

# A larger picture is cropped as it is decoded: it would cost more to upload than to resize.
_LONGEST_SIDE = 640


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance).clamp_min(0)


def _cubic(distance: Tensor) -> Tensor:
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = ((-0.5 * distance + 2.5) * distance - 4) * distance + 2
    return near.where(distance < 1, far * (distance < 2))


_FILTERS: dict[str, Callable[[Tensor], Tensor]] = {"bilinear": _triangle, "bicubic": _cubic}


def can_crop_on_device(preprocessing: Preprocessing, picture: Image.Image) -> bool:
    return (
        (preprocessing.crop_mode, len(preprocessing.mean)) == ("center", 3)
        and preprocessing.interpolation in _FILTERS
        and preprocessing.channel_order == "rgb"
        and preprocessing.size[0] == preprocessing.size[1]
        and preprocessing.crop_pct <= 1
        and max(picture.size) <= _LONGEST_SIDE
    )


class Canvas:
    """Pictures side by side in one tensor on the device, each in the corner of its own sheet."""

    def __init__(self, pictures: Sequence[npt.NDArray[np.uint8]], device: torch.device) -> None:
        sizes = torch.tensor([picture.shape[:2] for picture in pictures])
        shape = (len(pictures), *sizes.amax(0).tolist(), 3)
        # What lies beside a picture has no weight, so it need not be cleared.
        sheets = torch.empty(shape, dtype=torch.uint8, pin_memory=device.type == "cuda")
        for sheet, picture in zip(sheets.numpy(), pictures, strict=True):
            sheet[: picture.shape[0], : picture.shape[1]] = picture
        self._sheets, self._sizes = upload(sheets, device), upload(sizes, device)

    def crop(self, preprocessing: Preprocessing) -> Tensor:
        """uint8 [batch, 3, height, width], within rounding of `preprocessing.crop`."""
        side = preprocessing.size[0]
        short_side = int(side / preprocessing.crop_pct)
        scaled = short_side * self._sizes // self._sizes.amin(1, keepdim=True)
        pixels = self._sheets.permute(0, 3, 1, 2)
        # As in Pillow: across, then down, rounded after each. It takes some tall pictures down
        # first, and where bicubic overshoots is then clipped a few levels apart.
        for axis in (1, 0):
            old, new = self._sizes[:, axis, None, None], scaled[:, axis, None, None]
            centres = ((new - side) / 2).round() + torch.arange(side, device=old.device) + 0.5
            sources = torch.arange(pixels.shape[3], device=old.device)[:, None]
            distances = (sources + 0.5 - centres * old / new).abs() / (old / new).clamp_min(1)
            weights = _FILTERS[preprocessing.interpolation](distances) * (sources < old)
            weights /= weights.sum(1, keepdim=True)
            resized = pixels.flatten(1, 2).float() @ weights
            pixels = resized.round_().clamp_(0, 255).unflatten(1, (3, -1)).mT
        return pixels.byte()


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """From pinned memory and on a stream of its own, so that it overlaps the batch before."""
    if device.type != "cuda":
        return tensor
    computing, copying = torch.cuda.current_stream(device), _copy_stream(device)
    with torch.cuda.device(device), torch.cuda.stream(copying):
        uploaded = tensor.pin_memory().to(device, non_blocking=True)
    computing.wait_stream(copying)
    uploaded.record_stream(computing)
    return uploaded


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
