"""Plays a stream with and without its reference."""

from collections.abc import Iterator

import torch
from torch import Tensor

from acclimate.options import GENERIC
from acclimate.streams import Stream
from benchmarks.features import FeatureCache
from benchmarks.harness import new_stream
from benchmarks.renormalising import find_renormaliser
from benchmarks.streams import FLICKR, Case

# Neither the benchmarks nor the other gates use it.
_SEED, _BATCH_SIZE = 5, 32


@torch.no_grad()
def play(
    features: FeatureCache, case: Case, longest: int | None = None
) -> Iterator[tuple[Stream, Tensor, dict[str, int]]]:
    """After each batch: the stream, the batch's rows, and each id's true class."""
    images, truth, _ = case.build(features, [GENERIC], _SEED)
    classes = dict(zip(images.ids, truth.tolist(), strict=True))
    renormaliser = find_renormaliser(features, case.model) if images.crops else None
    references = (
        [] if case.sets[0].trade == FLICKR.trade else [case.encode_reference(features, [GENERIC])]
    )
    for reference in (None, *references):
        stream = new_stream(reference=reference, renormaliser=renormaliser, shortcut=None)
        for positions in torch.arange(len(images))[:longest].split(_BATCH_SIZE):
            stream.answer(batch := images.select(positions.tolist()))
            yield stream, stream.bank.find_rows(batch.ids), classes
