"""ONNX Runtime, for a source model that is an ONNX file. The file sets the precision."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn

from acclimate.classifiers.loading import Model
from acclimate.classifiers.onnx_models import OnnxGraph
from acclimate.engines import OWN_PRECISION, Engine, join_passes
from acclimate.engines.cores import divide_cores, share_workers


class OnnxEngine(Engine):
    def __init__(self, model: Model, device: torch.device, precision: str) -> None:
        super().__init__(model, device, OWN_PRECISION)
        graph = cast(OnnxGraph, model.network.model)
        provider = graph.open(device, threads=divide_cores()[1])
        self.runtime = f"ONNX Runtime, {provider.removesuffix('ExecutionProvider')}"
        # Image by image if it can, since dynamic quantisation makes a result depend on its batch.
        self._images_a_pass = (graph.fixed_batch or 1) if provider.startswith("CPU") else None
        self._device = device
        normaliser = nn.Identity() if graph.takes_bytes else model.preprocessing.normaliser()
        self._network = nn.Sequential(normaliser, model.network)

    def start(self, crops: Tensor) -> Callable[[], list[Tensor]]:
        parts = crops.cpu().split(self._images_a_pass or len(crops))
        passes = [share_workers().submit(self._network, part) for part in parts]
        return lambda: [
            output.to(self._device) for output in join_passes([each.result() for each in passes])
        ]
