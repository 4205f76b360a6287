"""Random views of a whole batch at once, on its device, from a generator of the caller's."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, conv2d, grid_sample, pad

_RGB_TO_YIQ = torch.tensor([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
_BLUR_RADIUS = 4


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """The defaults are the strong view of MoCo v2, as in the papers of pSTarC and robust-knn."""

    smallest_area: float = 0.2
    jitter: float = 0.4
    hue: float = 0.1
    jitter_share: float = 0.8
    grey_share: float = 0.2
    blur_share: float = 0.5

    def __call__(self, crops: Tensor, generator: torch.Generator) -> Tensor:
        """uint8 [batch, channels, height, width] to the same."""
        draws = torch.rand(13, len(crops), generator=generator)
        views = self._recolour(self._crop(crops.float(), *draws[:5]), *draws[5:11])
        return self._blur(views, *draws[11:]).round_().byte()

    def _crop(
        self, images: Tensor, area: Tensor, aspect: Tensor, x: Tensor, y: Tensor, flip: Tensor
    ) -> Tensor:
        area, aspect = _between(self.smallest_area, 1, area), (4 / 3) ** _between(-1, 1, aspect)
        sides = torch.stack([area * aspect, area / aspect], dim=1).sqrt().clamp_max(1)
        centre = (1 - sides) * _between(-1, 1, torch.stack([x, y], dim=1))
        sides[:, 0] *= (flip - 0.5).sign()
        transform = torch.cat([sides.diag_embed(), centre[..., None]], dim=2).to(images.device)
        grid = affine_grid(transform, list(images.shape), align_corners=False)
        return grid_sample(images, grid, padding_mode="border", align_corners=False)

    def _recolour(self, images: Tensor, jitter: Tensor, grey: Tensor, *draws: Tensor) -> Tensor:
        amounts = _between(-1, 1, torch.stack(draws)) * (jitter < self.jitter_share)
        brightness, contrast, saturation = 1 + self.jitter * amounts[:3]
        if images.shape[1] == 3:
            # Saturation scales the chroma plane of YIQ, and hue turns it.
            chroma = torch.polar(
                saturation * (grey >= self.grey_share), 2 * math.pi * self.hue * amounts[3]
            )
            turn = torch.eye(3).repeat(len(images), 1, 1)
            turn[:, 1, 1] = turn[:, 2, 2] = chroma.real
            turn[:, 1, 2], turn[:, 2, 1] = -chroma.imag, chroma.imag
            mix = (_RGB_TO_YIQ.inverse() @ turn @ _RGB_TO_YIQ).to(images.device)
            images = (mix @ images.flatten(2)).view(images.shape)
        brightness, contrast = torch.stack([brightness, contrast]).to(images)[..., None, None, None]
        images = images.mul_(brightness).clamp_(0, 255)
        mean = images.mean((1, 2, 3), keepdim=True)
        return images.sub_(mean).mul_(contrast).add_(mean).clamp_(0, 255)

    def _blur(self, images: Tensor, blur: Tensor, sigma: Tensor) -> Tensor:
        sigma = _between(0.1, 2, sigma).where(blur < self.blur_share, 1e-3)
        taps = (torch.arange(-_BLUR_RADIUS, _BLUR_RADIUS + 1) / sigma[:, None]).square().mul(-0.5)
        kernels = taps.softmax(1).repeat_interleave(images.shape[1], 0).to(images.device)
        planes = pad(images.flatten(0, 1)[None], [_BLUR_RADIUS] * 4, "replicate")
        for kernel in (kernels[:, None, :, None], kernels[:, None, None, :]):
            planes = conv2d(planes, kernel, groups=len(kernels))
        return planes.view(images.shape)


def _between(low: float, high: float, draw: Tensor) -> Tensor:
    return low + (high - low) * draw
