"""The baseline of test-time adaptation: normalise with the batch's own statistics."""

from torch import Tensor

from acclimate.errors import SettingError
from acclimate.learners import Learner, Lesson
from acclimate.trainee import Trainee


class Bn(Learner):
    def __init__(self, trainee: Trainee) -> None:
        super().__init__(trainee)
        if not trainee.batch_norms:
            raise SettingError("The model has no BatchNorm layer for `bn` to adapt: try `tent`.")
        # Images between two steps are normalised as the last step's batch was.
        trainee.set_statistics_momentum(1)

    def step(self, lesson: Lesson) -> tuple[Tensor, Tensor]:
        return self.trainee.run(lesson.crops, training=True)
