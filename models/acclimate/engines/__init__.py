"""An engine runs one model on one device at one precision. `choice` picks among them."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from acclimate.classifiers.loading import Model

OWN_PRECISION = "its own precision"


class Engine(ABC):
    runtime: str
    is_concurrent = False
    """Whether threads may use it at once. Its passes then run on `cores.share_workers`."""

    def __init__(self, model: Model, device: torch.device, precision: str) -> None:
        self.precision = precision

    def __str__(self) -> str:
        return f"{self.precision} ({self.runtime})"

    @property
    def is_exact(self) -> bool:
        return self.precision in ("fp32", OWN_PRECISION)

    @abstractmethod
    def start(self, crops: Tensor) -> Callable[[], list[Tensor]]:
        """Begins on uint8 [batch, channels, height, width]. The result waits for the network's
        outputs, in float32, so that several engines can work at once.
        """

    def run(self, crops: Tensor) -> list[Tensor]:
        return self.start(crops)()


def join_passes(passes: list[list[Tensor]]) -> list[Tensor]:
    return [torch.cat(outputs).float() for outputs in zip(*passes, strict=True)]
