"""One stream's learner at work: gathers images into steps, under the guard."""

import logging
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from acclimate.bank import State
from acclimate.engines.encoder import Encoded
from acclimate.learners import Batch, Learner
from acclimate.learners.guard import Comparison, Record, find_harm
from acclimate.options import StreamSettings

logger = logging.getLogger(__name__)
type CreateLearner = Callable[[str], Learner]
# A step can take gigabytes, so the whole process takes one at a time.
_stepping = threading.Lock()


@dataclass(frozen=True)
class Sample:
    """An image, and what was made of it without the learner."""

    crop: Tensor
    logits: Tensor
    features: Tensor
    answer: Tensor
    """The stream's method's probabilities."""
    opinion: Tensor
    is_fresh: bool
    """Repeats and near-duplicates are answered, but teach nothing."""


def list_samples(
    batch: Encoded, rows: Tensor, fresh: Tensor, answers: Tensor, opinions: Tensor
) -> list[Sample]:
    """`rows` are the batch's in the bank, and `fresh` those of them that are new evidence."""
    samples, unseen = [], set(fresh.tolist())
    for at, row in enumerate(rows.tolist()):
        parts = batch.crops, batch.logits, batch.source_features, answers, opinions
        # Copies, or one gathered image would keep its whole batch in memory.
        crop, logits, features, answer, opinion = (each[at].clone() for each in parts)
        samples.append(Sample(crop, logits, features, answer, opinion, row in unseen))
        unseen.discard(row)
    return samples


class OnlineLearning:
    def __init__(self, create: CreateLearner, settings: StreamSettings) -> None:
        self.learner = create(settings.learner)
        self.settings = settings
        self.record = Record()
        self.steps = 0
        self.rollbacks = 0
        self.last_step_harmed = False
        self._create = create
        self._gathered: list[Sample] = []
        self._outcomes: list[str | None] = []
        self._most_images = self.learner.trainer.count_fitting_images(self.learner.views)
        held = self.learner.trainer.network.state_dict() | self.learner.tensors()
        self._model_bytes = sum(tensor.nbytes for tensor in held.values())

    @property
    def in_use(self) -> bool:
        """Whether answers come from the learner's weights."""
        return self.record.shows_gain if self.settings.guard else self.steps > 0

    @property
    def step_images(self) -> int:
        return min(self.settings.step_images, self._most_images)

    @property
    def gathered(self) -> int:
        """Images that wait for the next step. Being pixels, they are never stored."""
        return len(self._gathered)

    def count_bytes(self) -> int:
        """Between steps, with room for the images of the next."""
        preprocessing = self.learner.trainer.source.preprocessing
        crop = math.prod([len(preprocessing.mean), *preprocessing.size])
        return self._model_bytes + self.settings.step_images * crop

    def state_dict(self) -> State:
        notes = {"steps": self.steps, "last_step_harmed": self.last_step_harmed}
        return notes, self.learner.tensors()

    def load_state_dict(self, notes: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self.steps, self.last_step_harmed = notes["steps"], notes["last_step_harmed"]
        # Format 1 has no count of a learner's images.
        tensors = {"images": torch.tensor(self.steps * self.step_images)} | tensors
        for name, tensor in self.learner.tensors().items():
            tensor.copy_(tensors[name])

    def drop_gathered(self) -> None:
        self._gathered = []

    def take_outcomes(self) -> list[str | None]:
        """For each step since the last call, why it was undone, or None."""
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def observe(self, images: Sequence[Sample]) -> tuple[Tensor, Tensor]:
        """Takes the steps that these images complete, and returns their logits and features."""
        outputs: dict[int, tuple[Tensor, Tensor]] = {}
        waiting = []
        for at, image in enumerate(images):
            if image.is_fresh:
                self._gathered.append(image)
                waiting.append(at)
            if len(self._gathered) >= self.step_images:
                with _stepping:
                    outputs.update(zip(reversed(waiting), reversed(self._step()), strict=False))
                waiting = []
        if self.steps and (rest := [at for at in range(len(images)) if at not in outputs]):
            crops = torch.stack([images[at].crop for at in rest])
            inferred = self.infer(crops, images[0].logits.device)
            outputs.update(zip(rest, zip(*inferred, strict=True), strict=True))
        pairs = [outputs.get(at, (each.logits, each.features)) for at, each in enumerate(images)]
        logits, features = (torch.stack(column) for column in zip(*pairs, strict=True))
        if fresh := [at for at, image in enumerate(images) if image.is_fresh]:
            images = [images[at] for at in fresh]
            self.record.add(_compare(logits[fresh], images, [each.answer for each in images]))
        return logits, features

    def infer(self, crops: Tensor, device: torch.device) -> list[Tensor]:
        """Logits and features, on the bank's `device`."""
        return [each.to(device) for each in self.learner.infer(crops)]

    def _step(self) -> list[tuple[Tensor, Tensor]]:
        images, self._gathered, is_guarded = self._gathered, [], self.settings.guard
        if not self.steps and self.step_images < self.settings.step_images:
            logger.warning(
                "Only %d images fit into step_memory, so steps have that many.", len(images)
            )
        batch = Batch(
            torch.stack([image.crop for image in images]),
            torch.Generator().manual_seed(self.steps),
            self.settings.learning_rate or self.learner.learning_rate,
            torch.stack([each.opinion for each in images]) if is_guarded else None,
        )
        tensors = list(self.learner.tensors().values())
        before = [tensor.clone() for tensor in tensors if is_guarded]
        try:
            logits, features = (t.to(images[0].logits.device) for t in self.learner.step(batch))
            step = _compare(logits, images, [image.logits for image in images])
            harm = find_harm(step, tensors) if is_guarded else None
        except torch.OutOfMemoryError:
            # BatchNorm ties a step's images together, so it cannot be split.
            harm = "out_of_memory"
        if harm:
            self._roll_back(tensors, before)
        self.steps += 1
        self.last_step_harmed = bool(harm)
        self._outcomes.append(harm)
        if harm:
            return [(image.logits, image.features) for image in images]
        return list(zip(logits, features, strict=True))

    def _roll_back(self, tensors: list[Tensor], before: list[Tensor]) -> None:
        self.rollbacks += 1
        # What was learned so far is no proof for what comes now.
        self.record = Record()
        if self.last_step_harmed:
            # Undoing one step did not help: the fault is older, or the domain has changed.
            self.learner = self._create(self.settings.learner)
            return
        for tensor, value in zip(tensors, before, strict=False):
            tensor.copy_(value)


def _compare(logits: Tensor, images: Sequence[Sample], rival: list[Tensor]) -> Comparison:
    return Comparison(logits, torch.stack(rival), torch.stack([each.opinion for each in images]))
