"""A copy of the source model that can be trained. The source itself never changes."""

from contextlib import nullcontext
from itertools import accumulate
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from acclimate.classifiers.loading import SourceModel
from acclimate.classifiers.networks import copy_to_device
from acclimate.classifiers.outputs import pair_logit
from acclimate.classifiers.support import check_trainable
from acclimate.engines.devices import compute_in, full_fp32
from acclimate.options import Options

# The first layers hold few of a network's weights, and most of what a backward pass costs.
_FROZEN_SHARE = 0.07
# Of a bias that starts at 0, per number.
_LEAST_SIZE = 0.01
_saved_bytes = WeakKeyDictionary[nn.Module, dict[object, int]]()
BatchNorm = nn.modules.batchnorm._BatchNorm


class Trainer:
    def __init__(
        self,
        source: SourceModel,
        device: torch.device,
        *,
        bf16: bool,
        step_memory: int = Options.step_memory,
    ) -> None:
        check_trainable(source)
        self.source = source
        self.device = device
        self.network = copy_to_device(source.network, device)
        self.batch_norms = [each for each in self.network.modules() if isinstance(each, BatchNorm)]
        self._normalise = source.preprocessing.normaliser().to(device)
        self._bf16, self._step_bytes = bf16, step_memory << 20
        self._trained: list[nn.Parameter] = []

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
        self._trained = parameters
        self._optimiser = torch.optim.SGD(
            [parameter.requires_grad_() for parameter in parameters],
            momentum=0.9,
            nesterov=True,
            weight_decay=weight_decay,
        )
        # Made now, so that `tensors` is the same set before and after the first step.
        for parameter in parameters:
            self._optimiser.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)

    def freeze_first_layers(self) -> None:
        """Their BatchNorm statistics still adapt."""
        sizes = [each.numel() for each in self._trained]
        for parameter, so_far in zip(self._trained, accumulate(sizes), strict=True):
            parameter.requires_grad_(so_far > _FROZEN_SHARE * sum(sizes))

    def count_fitting_images(self, views: int) -> int:
        """How many fit into the memory of a step that holds this many `views` of each."""
        key = self._bf16, tuple(each.requires_grad for each in self.network.parameters())
        if key not in (known := _saved_bytes.setdefault(self.source.network, {})):
            known[key] = self._measure_saved_bytes(3) - self._measure_saved_bytes(2)
        # As much again as one view saves, for the gradients and the passing tensors.
        return max(2, self._step_bytes // max(1, (views + 1) * known[key]))

    def descend(self, loss: Tensor, learning_rate: float, *, relative: bool = False) -> None:
        """With `relative`, each tensor's gradient is scaled to the tensor's size, as in LARS."""
        self._optimiser.param_groups[0]["lr"] = learning_rate
        try:
            with nullcontext() if self._bf16 else full_fp32(self.device):
                loss.backward()
            for parameter in self._trained if relative else ():
                if (gradient := parameter.grad) is not None:
                    size = (
                        parameter.detach().norm().clamp_min(_LEAST_SIZE * parameter.numel() ** 0.5)
                    )
                    gradient *= size / gradient.norm().clamp_min(1e-12)
            self._optimiser.step()
        finally:
            self._optimiser.zero_grad()

    def tensors(self) -> dict[str, Tensor]:
        """All that training changes, by name. Writing to them changes the model."""
        found, trained = dict(self.network.named_buffers()), set(self._trained)
        for name, parameter in self.network.named_parameters():
            if parameter in trained:
                found[name] = parameter.detach()
                found[f"momentum.{name}"] = self._optimiser.state[parameter]["momentum_buffer"]
        return found

    @torch.enable_grad()
    def _measure_saved_bytes(self, images: int) -> int:
        """What a pass keeps for its gradients."""
        saved: dict[int, Tensor] = {}
        preprocessing = self.source.preprocessing
        crops = torch.full([images, len(preprocessing.mean), *preprocessing.size], 128).byte()
        with saved_tensors_hooks(lambda each: saved.setdefault(id(each), each), lambda each: each):
            self.run(crops)
        total = sum(each.nbytes for each in saved.values())
        saved.clear()
        return total
