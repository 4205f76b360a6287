"""Puts the convolutions of a BatchNorm and ReLU network into int8, with no real images.

Made-up pictures alone say little about what a channel holds on real ones. But in training mode,
BatchNorm gives each channel the mean and spread that it had on the training set, whatever the
pictures are. So the ranges are read in that mode.
"""

import copy
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d

from acclimate.classifiers.loading import Model
from acclimate.imaging.synthetic import draw_calibration_crops

# Of a convolution's output, in pixels of the image. On finer maps, pale or blurred detail is under
# one level of int8. On coarser ones, real objects go far past any peak of a made-up picture.
_STRIDES = range(8, 17)


@dataclass(frozen=True)
class _Inputs:
    """What one convolution is given, channel by channel."""

    peaks: Tensor
    means: Tensor

    def choose_steps(self) -> Tensor:
        # A channel that was quiet here may not be on real images, so each gets some room.
        return (self.peaks / 2 + 2 * self.peaks.mean()) / 255


class _Int8Convolution(nn.Module):
    """Each input channel has a step of its own, which is folded into the weights."""

    def __init__(self, layer: nn.Conv2d, inputs: _Inputs) -> None:
        super().__init__()
        steps = inputs.choose_steps()[:, None, None]
        scaled = layer.weight * steps
        self.levels_a_unit = nn.Buffer(1 / steps)
        self.scales = nn.Buffer(scaled.abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-20) / 127)
        self.levels = nn.Buffer((scaled / self.scales).round().to(torch.int8))
        # Rounded weights shift each output's mean, which is most of their harm.
        shift = (self.levels * self.scales / steps - layer.weight).sum((2, 3)) @ inputs.means
        self.bias = nn.Buffer((0 if layer.bias is None else layer.bias) - shift)
        self._convolve = partial(
            conv2d, stride=layer.stride, padding=layer.padding, dilation=layer.dilation
        )

    def forward(self, inputs: Tensor) -> Tensor:
        levels = torch.fake_quantize_per_tensor_affine(inputs * self.levels_a_unit, 1.0, 0, 0, 255)
        return self._convolve(levels, self.levels.float() * self.scales, self.bias)


@torch.no_grad()
def quantise_convolutions(model: Model) -> nn.Module | None:
    """A copy of the network, or None if too few of its convolutions are suited."""
    if not any(isinstance(each, nn.BatchNorm2d) for each in model.network.modules()):
        return None
    seen = _watch_convolutions(model)
    suited = {name: inputs for name, inputs in seen.items() if inputs}
    if 4 * len(suited) <= len(seen):
        return None
    network = copy.deepcopy(model.network)
    layers = {name: each for name, each in network.named_modules() if isinstance(each, nn.Conv2d)}
    for name, inputs in suited.items():
        network.set_submodule(name, _Int8Convolution(layers[name], inputs))
    return network


def _watch_convolutions(model: Model) -> dict[str, _Inputs | None]:
    """By name. Only a plain convolution that follows a ReLU and runs once is suited."""
    network, crops = copy.deepcopy(model.network), draw_calibration_crops(model.preprocessing)
    seen: dict[str, _Inputs | None] = {}

    def watch(name: str, layer: nn.Conv2d, arguments: tuple[Tensor], outputs: Tensor) -> None:
        (inputs,) = arguments
        is_suited = (
            (type(layer), layer.groups, layer.padding_mode) == (nn.Conv2d, 1, "zeros")
            and round(crops.shape[2] / outputs.shape[2]) in _STRIDES
            and inputs.min() == 0 < inputs.max()
            and name not in seen
        )
        seen[name] = _Inputs(inputs.amax((0, 2, 3)), inputs.mean((0, 2, 3))) if is_suited else None

    for name, layer in network.named_modules():
        layer.training = isinstance(layer, nn.BatchNorm2d)
        if isinstance(layer, nn.Conv2d):
            layer.register_forward_hook(partial(watch, name))
    network(model.preprocessing.normaliser()(crops))
    return seen
