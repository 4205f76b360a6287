"""Plain PyTorch: it runs any model on any device, and in fp32 it is the reference."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from acclimate.classifiers.loading import Model
from acclimate.classifiers.networks import copy_to_device
from acclimate.engines import Engine, join_passes
from acclimate.engines.devices import compute_in

# A CPU is fastest while a pass's activations fit its cache; a GPU wants all it can get.
_IMAGES_A_PASS = {"cpu": 8, "cuda": 256}


class EagerEngine(Engine):
    runtime = "PyTorch"

    def __init__(self, model: Model, device: torch.device, precision: str) -> None:
        super().__init__(model, device, precision)
        self.device = device
        self._normalise = model.preprocessing.normaliser().to(device)
        self.network = copy_to_device(model.network, device)
        for layer in self.network.modules():
            # Cast once, not by autocast on every pass. Normalisation layers keep fp32.
            if precision == "bf16" and type(layer) in (nn.Conv2d, nn.Linear):
                layer.bfloat16()

    @torch.no_grad()
    def start(self, crops: Tensor) -> Callable[[], list[Tensor]]:
        passes = [self.run_pass(part) for part in crops.split(_IMAGES_A_PASS[self.device.type])]
        return lambda: join_passes(passes)

    def run_pass(self, crops: Tensor) -> list[Tensor]:
        return self.forward(crops.to(self.device).contiguous(memory_format=torch.channels_last))

    def forward(self, crops: Tensor) -> list[Tensor]:
        images = self._normalise(crops)
        with compute_in(self.device, bf16=self.precision == "bf16"):
            return list(self.network(images))
