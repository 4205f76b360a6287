"""A copy of the source model that can be trained. The source itself never changes."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn

from acclimate.classifiers.loading import SourceModel
from acclimate.classifiers.networks import copy_to_device
from acclimate.classifiers.outputs import pair_logit
from acclimate.classifiers.support import check_trainable
from acclimate.engines.devices import compute_in, full_fp32

BatchNorm = nn.modules.batchnorm._BatchNorm


class Trainer:
    def __init__(self, source: SourceModel, device: torch.device, *, bf16: bool) -> None:
        check_trainable(source)
        self.source = source
        self.device = device
        self.network = copy_to_device(source.network, device)
        self.batch_norms = [each for each in self.network.modules() if isinstance(each, BatchNorm)]
        self._normalise = source.preprocessing.normaliser().to(device)
        self._bf16 = bf16

    def run(self, crops: Tensor, *, training: bool = False) -> tuple[Tensor, Tensor]:
        """uint8 [batch, channels, height, width] to logits and features, in float32."""
        # Dropout stays off: it draws from a generator that all streams share.
        for layer in self.batch_norms:
            layer.train(training)
        crops = crops.to(self.device).contiguous(memory_format=torch.channels_last)
        with compute_in(self.device, bf16=self._bf16):
            outputs, features = self.network(self._normalise(crops))
        return self.source.outputs.read_logits(outputs.float()), features.float()

    def classify(self, features: Tensor) -> Tensor:
        """[batch, width] to logits, through the head alone."""
        outputs = []
        with compute_in(self.device, bf16=self._bf16):
            for head in self.network.heads():
                inputs = features[..., None, None] if isinstance(head, nn.Conv2d) else features
                outputs.append(head.eval()(inputs).flatten(1))
        return pair_logit(torch.stack(outputs).float().mean(0))

    def set_statistics_momentum(self, momentum: float) -> None:
        """How far a training batch moves the statistics that BatchNorm answers with."""
        for layer in self.batch_norms:
            layer.momentum = momentum

    def create_optimiser(self, parameters: list[nn.Parameter], weight_decay: float = 0.0) -> None:
        """SGD with Nesterov momentum, as in all the papers."""
        self._optimiser = torch.optim.SGD(
            [parameter.requires_grad_() for parameter in parameters],
            momentum=0.9,
            nesterov=True,
            weight_decay=weight_decay,
        )
        # Made now, so that `tensors` is the same set before and after the first step.
        for parameter in parameters:
            self._optimiser.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)

    def descend(self, loss: Tensor, learning_rate: float) -> None:
        self._optimiser.param_groups[0]["lr"] = learning_rate
        try:
            with nullcontext() if self._bf16 else full_fp32(self.device):
                loss.backward()
            self._optimiser.step()
        finally:
            self._optimiser.zero_grad()

    def tensors(self) -> dict[str, Tensor]:
        """All that training changes, by name. Writing to them changes the model."""
        found = dict(self.network.named_buffers())
        for name, parameter in self.network.named_parameters():
            if parameter.requires_grad:
                found[name] = parameter.detach()
                found[f"momentum.{name}"] = self._optimiser.state[parameter]["momentum_buffer"]
        return found
