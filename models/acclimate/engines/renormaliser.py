"""Runs the source model with a stream's own BatchNorm statistics in the place of its stored ones.

This is AdaBN (Li et al., 2016), made online: each batch joins the statistics, and is then
normalised by them. So a batch may be of one image, and no pixels have to be kept.
"""

import threading

import torch
from torch import Tensor, nn

from acclimate.classifiers.loading import SourceModel
from acclimate.engines.eager import EagerEngine

BatchNorm = nn.modules.batchnorm._BatchNorm

# A stream is only renormalised once it has shown every class several times, in 256 images.
MOST_CLASSES = 32
LARGEST_PASS = 32


def can_renormalise(source: SourceModel) -> bool:
    return len(source.labels.names) <= MOST_CLASSES and bool(_list_layers(source.network))


class Renormaliser:
    """One copy of the model serves all streams, in turn."""

    def __init__(self, source: SourceModel, device: torch.device, *, bf16: bool) -> None:
        self._engine = EagerEngine(source, device, "bf16" if bf16 else "fp32")
        self._read_logits = source.outputs.read_logits
        layers = _list_layers(self._engine.network)
        sizes = [layer.num_features for layer in layers]
        self._moments = torch.zeros(2, sum(sizes), device=device)
        for layer, moments in zip(layers, self._moments.split(sizes, dim=1), strict=True):
            layer.running_mean, layer.running_var = moments
            layer.register_forward_pre_hook(self._join_batch)
        self._weight = 0.0
        self._counted: Tensor | None = None
        self._lock = threading.Lock()

    @torch.no_grad()
    def run(
        self, crops: Tensor, counted: Tensor, moments: Tensor | None, weight: float
    ) -> tuple[Tensor, Tensor]:
        """Logits for uint8 [batch, channels, height, width], and the new moments.

        `moments` [2, channels of all layers] are the means and variances so far. The images that
        the mask `counted` marks make up `weight` of the new ones.
        """
        with self._lock:
            self._moments[:] = 0 if moments is None else moments
            self._weight, self._counted = weight, None if counted.all() else counted
            logits = self._read_logits(self._engine.run_pass(crops)[0].float())
            # One copy to where the bank is, since each waits for the GPU.
            joined = torch.cat([logits.flatten(), self._moments.flatten()]).to(counted.device)
        outputs, new = joined.split([logits.numel(), self._moments.numel()])
        return outputs.view_as(logits), new.view_as(self._moments).clone()

    def _join_batch(self, layer: nn.Module, inputs: tuple[Tensor]) -> None:
        if not (weight := self._weight):
            return
        values, counted = inputs[0], self._counted
        # Some models fold each image's tokens or windows into the batch.
        if counted is not None and len(values) % len(counted) == 0:
            values = values[counted.repeat_interleave(len(values) // len(counted))]
        mean, variance = (
            each.float() for each in torch.batch_norm_update_stats(values, None, None, 0.0)
        )
        old_mean, old_variance = map(layer.get_buffer, ("running_mean", "running_var"))
        old_variance.lerp_(variance, weight).add_(weight * (1 - weight) * (mean - old_mean) ** 2)
        old_mean.lerp_(mean, weight)


def _list_layers(network: nn.Module) -> list[BatchNorm]:
    layers = (each for each in network.modules() if isinstance(each, BatchNorm))
    return [layer for layer in layers if layer.running_mean is not None]
