"""Runs one model on one device at one precision."""

import torch
from torch import Tensor, nn

from acclimate.errors import SettingError
from acclimate.loading import Model
from acclimate.options import PRECISIONS, check_choice

# A CPU is fastest while a pass's activations fit its cache; a GPU wants all it can get.
_IMAGES_A_PASS = {"cpu": 8, "cuda": 256}


class Engine:
    def __init__(self, model: Model, device: torch.device, precision: str) -> None:
        self._preprocessing = model.preprocessing
        self._device = device
        self._bf16 = precision == "bf16"
        self._network = model.network.requires_grad_(False).to(device)
        for layer in self._network.modules():
            if isinstance(layer, nn.Conv2d):
                layer.to(memory_format=torch.channels_last)
            # Cast once, not by autocast on every pass. Normalisation layers keep fp32.
            if self._bf16 and type(layer) in (nn.Conv2d, nn.Linear):
                layer.bfloat16()

    @torch.no_grad()
    def run(self, crops: Tensor) -> list[Tensor]:
        """uint8 [batch, channels, height, width] to the network's outputs, in float32."""
        passes = []
        for chunk in crops.split(_IMAGES_A_PASS[self._device.type]):
            chunk = chunk.to(self._device).contiguous(memory_format=torch.channels_last)
            images = self._preprocessing.normalise(chunk)
            with torch.autocast(self._device.type, torch.bfloat16, enabled=self._bf16):
                passes.append(self._network(images))
        return [torch.cat(outputs).float() for outputs in zip(*passes, strict=True)]


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = ["auto", "cpu", *(["cuda"] if gpus else []), *gpus]
    if name not in present:
        raise SettingError(f"This machine has no device {name!r}: use one of {', '.join(present)}.")
    return torch.device(name)


def choose_precision(name: str, device: torch.device) -> str:
    if check_choice("precision", name, PRECISIONS) != "auto":
        return name
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return "bf16" if native else "fp32"
