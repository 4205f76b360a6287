"""For a source model that runs in a runtime of its own, which also sets the precision."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from acclimate.classifiers.loading import Model
from acclimate.engines import OWN_PRECISION, Engine, join_passes
from acclimate.engines.cores import divide_cores, share_workers


class BlackBoxEngine(Engine):
    def __init__(self, model: Model, device: torch.device) -> None:
        super().__init__(model, device, OWN_PRECISION)
        box = model.black_box
        assert box
        self._images_a_pass = box.open(device, threads=divide_cores()[1])
        self.runtime, self._device = box.runtime, device
        self.is_concurrent = bool(self._images_a_pass)
        normaliser = nn.Identity() if box.takes_bytes else model.preprocessing.normaliser()
        self._network = nn.Sequential(normaliser, model.network)

    def start(self, crops: Tensor) -> Callable[[], list[Tensor]]:
        waits: list[Callable[[], list[Tensor]]] = [partial(self._network, crops := crops.cpu())]
        if self._images_a_pass:
            parts = crops.split(self._images_a_pass)
            waits = [share_workers().submit(self._network, part).result for part in parts]
        return lambda: [each.to(self._device) for each in join_passes([wait() for wait in waits])]
