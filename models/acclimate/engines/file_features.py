"""Encodes image files, and keeps the results between starts."""

import hashlib
import json
import logging
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save
from torch import Tensor

from acclimate.classifiers.reference_files import refuse_unreadable
from acclimate.engines.cache import find_cached
from acclimate.engines.encoder import Encoder
from acclimate.engines.runner import check_prepared
from acclimate.errors import ImageError, ModelError, abridge
from acclimate.imaging import read_content
from acclimate.imaging.formats import open_file
from acclimate.imaging.locations import is_remote, refuse

logger = logging.getLogger(__name__)

# Raise it when a change to decoding or to the features outdates what is cached.
_RECIPE = 1
_LIBRARIES = ("acclimate", "timm", "pillow")
_FILES_A_BATCH = 64


def encode_files(paths: Sequence[Path], encoder: Encoder) -> tuple[list[str], Tensor, Tensor]:
    """Each file's id, generic features [files, width] and logits [files, classes], on the CPU."""

    def write(folder: Path) -> None:
        # Headers first, so that a bad last file does not cost the whole wait.
        refuse_unreadable(list(filter(None, encoder.decoders.map(_check_header, paths))))
        logger.info("Encoding the reference's %d files.", len(paths))
        ids, features, logits = zip(
            *(
                _encode_batch(paths[start : start + _FILES_A_BATCH], encoder)
                for start in range(0, len(paths), _FILES_A_BATCH)
            ),
            strict=True,
        )
        (folder / "ids").write_text(json.dumps([id_ for part in ids for id_ in part]))
        tensors = {"features": torch.cat(features), "logits": torch.cat(logits)}
        (folder / "tensors").write_bytes(save(tensors))

    name = f"reference-{_fingerprint(paths, encoder)}"
    with find_cached(encoder.source, encoder.device, name, write) as folder:
        tensors = load((folder / "tensors").read_bytes())
        return json.loads((folder / "ids").read_text()), tensors["features"], tensors["logits"]


def _fingerprint(paths: Sequence[Path], encoder: Encoder) -> str:
    """Of all that the results follow from, beside the source and the hardware."""
    setting = [
        [_RECIPE, *map(version, _LIBRARIES), encoder.source.outputs, encoder.decoding],
        [(generic.fingerprint, generic.network) for generic in encoder.generics],
        list(map(str, encoder.engines)),
        list(encoder.decoders.map(_describe_file, paths)),
    ]
    return hashlib.sha256(repr(setting).encode()).hexdigest()[:32]


def _describe_file(path: Path) -> object:
    """It differs whenever the content does."""
    if not is_remote(path):
        return str(path.resolve()), (stat := path.stat()).st_size, stat.st_mtime_ns
    remote: Any = path
    try:
        return str(path), remote.fs.ukey(remote.path)
    except Exception as error:  # Each protocol's library has errors of its own.
        raise refuse(path, error) from error


def _check_header(path: Path) -> str | None:
    try:
        if not is_remote(path) and isinstance(content := read_content(path), bytes):
            open_file(content, None)
    except ImageError as error:
        return f"{path}: {error}"
    return None


def _encode_batch(paths: Sequence[Path], encoder: Encoder) -> tuple[Sequence[str], Tensor, Tensor]:
    results = encoder.try_prepare_all(list(paths))
    refuse_unreadable([each for each in results if isinstance(each, str)])
    batch = encoder.encode(encoder.attach(check_prepared(results), encoder.stand_in(len(paths))))
    features, logits = batch.generic_features.cpu(), batch.logits.cpu()
    for whose, outputs in (("The model's", logits), ("A generic extractor's", features)):
        if faults := [str(paths[at]) for at in (~outputs.isfinite().all(1)).nonzero().flatten()]:
            raise ModelError(
                f"{whose} output is not finite on the reference's {abridge(faults)}: "
                "check its weights, or use fp32."
            )
    return batch.ids, features, logits
