"""From a reference set's files to its features."""

import logging
import math
import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch

from acclimate.bank.reference import Reference
from acclimate.classifiers.labels import Labels
from acclimate.classifiers.reference_files import ReferenceFiles
from acclimate.engines.devices import plain_modes
from acclimate.engines.encoder import Encoder
from acclimate.engines.file_features import encode_files
from acclimate.errors import LabelError, ModelError, abridge
from acclimate.types import ReferenceInfo

logger = logging.getLogger(__name__)

MOST_IMAGES = 5000
# Of the way from chance to no errors; and how far under that a small reference must lie.
_NEAR_CHANCE, _STANDARD_ERRORS = 0.25, 1.3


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
        if is_external := encoder.source.origin == "external":
            given = files.read_logits(encoder.source.labels)
            logits = torch.tensor(given)[chosen] if given else logits
        tensors = features, logits, torch.tensor(classes)
        reference = Reference(*(each[rows].to(encoder.bank_device) for each in tensors))
        return replace(reference, logits=None) if is_external and not given else reference


def describe_reference(reference: Reference) -> ReferenceInfo:
    label, logits = reference.label, reference.logits
    accuracy = None if logits is None else int((logits.argmax(1) == label).sum()) / len(label)
    return ReferenceInfo(len(label), len(label.unique()), accuracy)


def check_accuracy(reference: Reference, labels: Labels) -> None:
    """Refuses a model that the reference shows to be near chance, each class weighing the same."""
    if reference.logits is None:
        return
    answers, chance = reference.logits.argmax(1), 1 / len(labels)
    classes, position, sizes = reference.label.unique(return_inverse=True, return_counts=True)
    weights = 1 / (len(classes) * sizes[position])
    accuracy, least = (
        float(weights[answers == reference.label].sum()),
        chance + _NEAR_CHANCE * (1 - chance),
    )
    error = math.sqrt(least * (1 - least) * float(weights.square().sum()))
    if accuracy + _STANDARD_ERRORS * error >= least:
        return
    errors = Counter(zip(reference.label.tolist(), answers.tolist(), strict=True))
    truth, answer = max((pair for pair in errors if pair[0] != pair[1]), key=errors.__getitem__)
    raise ModelError(
        f"The model gets {accuracy:.0%} of the reference right, class by class, where chance is "
        f"{chance:.1%}; most often it takes {labels.names[truth]!r} for {labels.names[answer]!r}. "
        "Check --preprocessing, and the order of --labels. If both are right, give "
        "--no-check-reference."
    )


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
