"""Compares a retrained model with the original on the reference, to show what it has forgotten."""

from collections.abc import Iterator

import torch
from torch import Tensor

from acclimate.bank.reference_loading import sample_evenly
from acclimate.classifiers.reference_files import ReferenceFiles
from acclimate.imaging.samples import Decoding
from acclimate.learners.trainer import Trainer
from acclimate.offline.collection import Collection

_MOST_IMAGES, _BATCH_SIZE = 2000, 32
_CLASSES_SHOWN = 10


class ReferenceCheck:
    """Make it before the training."""

    def __init__(self, files: ReferenceFiles, trainer: Trainer, decoding: Decoding) -> None:
        classes = files.class_indices(trainer.source.labels)
        chosen = sample_evenly(classes, _MOST_IMAGES)
        paths, truth = [files.paths[at] for at in chosen], torch.tensor(classes)[chosen]
        self._images, self._trainer = Collection(paths, torch.empty(0), truth, decoding), trainer
        self._before = self._measure_recalls()

    def compare(self) -> Iterator[str]:
        before, after = self._before, self._measure_recalls()
        yield (
            f"On the reference, class-mean accuracy was {before.mean():.1%} and is now "
            f"{after.mean():.1%}."
        )
        classes, names = self._images.labels.unique(), self._trainer.source.labels.names
        for at in (after - before).argsort(stable=True)[:_CLASSES_SHOWN]:
            if after[at] < before[at]:
                yield f"  {names[classes[at]]!r} fell from {before[at]:.0%} to {after[at]:.0%}"

    @torch.no_grad()
    def _measure_recalls(self) -> Tensor:
        truth, trainer = self._images.labels, self._trainer
        batches = torch.arange(len(truth)).split(_BATCH_SIZE)
        crops = self._images.read(batches, trainer.source.preprocessing)
        is_right = torch.cat([trainer.run(each)[0].argmax(1).cpu() for each in crops]) == truth
        return torch.stack([is_right[truth == each].float().mean() for each in truth.unique()])
