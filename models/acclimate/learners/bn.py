"""The baseline of test-time adaptation: normalise with the batch's own statistics."""

from torch import Tensor

from acclimate.errors import SettingError
from acclimate.learners import Batch, Learner
from acclimate.learners.trainer import Trainer


class Bn(Learner):
    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        if not trainer.batch_norms:
            raise SettingError("The model has no BatchNorm layer for `bn` to adapt: try `tent`.")
        # Images between two steps are normalised as the last step's batch was.
        trainer.set_statistics_momentum(1)

    def step(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self.trainer.run(batch.crops, training=True)
