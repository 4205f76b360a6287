"""Wang et al., "Tent: Fully Test-time Adaptation by Entropy Minimization", ICLR 2021: batch
statistics, and a step on the norm layers' scale and shift. The answer comes before the step.
"""

import torch
from torch import Tensor, nn

from acclimate.errors import SettingError
from acclimate.learners import Learner, Lesson
from acclimate.losses import entropy
from acclimate.trainee import BatchNorm, Trainee


class Tent(Learner):
    learning_rate = 2.5e-4

    def __init__(self, trainee: Trainee) -> None:
        super().__init__(trainee)
        self.parameters = [
            parameter
            for layer in trainee.network.modules()
            if isinstance(layer, BatchNorm | nn.LayerNorm | nn.GroupNorm | nn.RMSNorm)
            for parameter in layer.parameters(recurse=False)
        ]
        if not self.parameters:
            raise SettingError("The model has no normalisation layer to train: try `pstarc`.")
        trainee.create_optimiser(self.parameters)
        trainee.set_statistics_momentum(1)

    @torch.enable_grad()
    def step(self, lesson: Lesson) -> tuple[Tensor, Tensor]:
        logits, features = self.trainee.run(lesson.crops, training=True)
        self.trainee.descend(entropy(logits.softmax(1)).mean(), lesson.learning_rate)
        return logits.detach(), features.detach()
