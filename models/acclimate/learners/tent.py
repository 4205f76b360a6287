"""Wang et al., "Tent: Fully Test-time Adaptation by Entropy Minimization", ICLR 2021: batch
statistics, and a step on the norm layers' scale and shift. The answer comes before the step.
"""

import torch
from torch import Tensor, nn

from acclimate.errors import SettingError
from acclimate.learners import Batch, Learner
from acclimate.learners.losses import entropy
from acclimate.learners.trainer import BatchNorm, Trainer


class Tent(Learner):
    learning_rate = 2.5e-4

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        self.parameters = [
            parameter
            for layer in trainer.network.modules()
            if isinstance(layer, BatchNorm | nn.LayerNorm | nn.GroupNorm | nn.RMSNorm)
            for parameter in layer.parameters(recurse=False)
        ]
        if not self.parameters:
            raise SettingError("The model has no normalisation layer to train: try `pstarc`.")
        trainer.create_optimiser(self.parameters)
        trainer.set_statistics_momentum(1)

    @torch.enable_grad()
    def step(self, batch: Batch) -> tuple[Tensor, Tensor]:
        logits, features = self.trainer.run(batch.crops, training=True)
        self.trainer.descend(entropy(logits.softmax(1)).mean(), batch.learning_rate)
        return logits.detach(), features.detach()
