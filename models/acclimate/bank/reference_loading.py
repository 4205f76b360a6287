"""From a reference set's files to its features."""

import logging
import random
from collections import Counter, defaultdict
from collections.abc import Sequence

import torch

from acclimate.bank.reference import Reference
from acclimate.classifiers.reference_files import ReferenceFiles
from acclimate.engines.devices import plain_modes
from acclimate.engines.encoder import Encoder
from acclimate.engines.file_features import encode_files
from acclimate.errors import LabelError, abridge
from acclimate.types import ReferenceInfo

logger = logging.getLogger(__name__)

MOST_IMAGES = 5000


def load_reference(files: ReferenceFiles, encoder: Encoder) -> Reference:
    # Labels are read anew at each start. Only what follows from the pixels is cached.
    classes = files.class_indices(encoder.source.labels)
    if files.skipped:
        logger.warning("Skipped in the reference: %s.", abridge(files.skipped))
    if len(chosen := sample_evenly(classes, MOST_IMAGES)) < len(classes):
        logger.warning(
            "The reference has %d images. A sample of %d is used, with fewer of the commonest "
            "classes.",
            len(classes),
            len(chosen),
        )
    paths, classes = [files.paths[at] for at in chosen], [classes[at] for at in chosen]
    with plain_modes(encoder.device):
        ids, features, logits = encode_files(paths, encoder)
        rows, disputed = _find_distinct(ids, classes)
        if conflicts := [" = ".join(str(paths[at]) for at in each) for each in disputed]:
            problem = f"The reference has the same picture in two classes ({abridge(conflicts)})"
            if not rows:
                raise LabelError(f"{problem}, and no other: give each picture one label.")
            logger.warning("%s. Such pictures are left out.", problem)
        tensors = features, logits, torch.tensor(classes)
        return Reference(*(each[rows].to(encoder.device) for each in tensors))


def describe_reference(reference: Reference) -> ReferenceInfo:
    label = reference.label
    right = int((reference.logits.argmax(1) == label).sum())
    return ReferenceInfo(len(label), len(label.unique()), right / len(label))


def sample_evenly(classes: Sequence[int], count: int) -> list[int]:
    """At most `count` positions. The classes take turns, so a rare one stays whole."""
    taken, turns = Counter[int](), {}
    for at in random.Random(0).sample(range(len(classes)), len(classes)):
        taken[classes[at]] += 1
        turns[at] = taken[classes[at]]
    return sorted(sorted(turns, key=turns.__getitem__)[:count])


def _find_distinct(ids: Sequence[str], classes: Sequence[int]) -> tuple[list[int], list[list[int]]]:
    """A position of each picture that has one class; and of each other picture, one a class."""
    pictures = defaultdict[str, dict[int, int]](dict)
    for at, (id_, index) in enumerate(zip(ids, classes, strict=True)):
        pictures[id_].setdefault(index, at)
    found = [list(each.values()) for each in pictures.values()]
    return [each[0] for each in found if len(each) == 1], [each for each in found if len(each) > 1]
