"""Models that bring their own code: TorchScript and .pt2 files, and Python callables."""

import hashlib
import os
import pkgutil
import sys
import warnings
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from acclimate.classifiers.black_box import BlackBox
from acclimate.classifiers.loaded import LoadedModel
from acclimate.errors import ModelError, first_line

# The file by which each kind of archive is known.
_MARKERS = {"constants.pkl": "TorchScript", "archive_format": "torch.export"}


class _Program(BlackBox):
    largest_batch = 32

    def __init__(
        self,
        call: Callable[[Tensor], Any],
        runtime: str,
        digest: bytes,
        shape: Sequence[object] = (None,) * 4,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(digest, shape, takes_bytes=dtype is torch.uint8)
        self.runtime = runtime
        # In a closure, or torch would take it for a layer of ours.
        self._call: Callable[[Tensor], Any] = lambda images: call(images.to(dtype))

    def run(self, images: Tensor) -> Any:
        return self._call(images)


def find_format(path: Path) -> str | None:
    if not (path.is_file() and zipfile.is_zipfile(path)):
        return None
    with zipfile.ZipFile(path) as archive:
        names = {name.rpartition("/")[2] for name in archive.namelist()}
    return next((kind for marker, kind in _MARKERS.items() if marker in names), None)


def load_file(path: Path, kind: str) -> LoadedModel:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").digest()
    load = _load_script if kind == "TorchScript" else _load_exported
    try:
        with warnings.catch_warnings(action="ignore"):
            call, shape, dtype = load(path)
    except ModelError:
        raise
    except Exception as error:  # Deserialising fails with nearly every type.
        raise ModelError(f"Cannot load {path} as a {kind} file ({first_line(error)}).") from error
    return _Program(call, f"{kind}, CPU", digest, shape, dtype).describe("torch", path.name)


def adopt_callable(call: Callable[[Tensor], Any]) -> LoadedModel:
    name = getattr(call, "__qualname__", type(call).__qualname__)
    program = _Program(call, "Python", hashlib.sha256(name.encode()).digest())
    return program.describe("module", "the callable's own")


def import_model(name: str) -> Any:
    """`module:attribute`, from the current folder too."""
    try:
        with mock.patch("sys.path", [*sys.path, str(Path.cwd())]):
            found = pkgutil.resolve_name(name)
    except Exception as error:  # It is the user's own code that runs.
        raise ModelError(f"Cannot import {name} ({first_line(error)}).") from error
    if not callable(found) or isinstance(found, type):
        raise ModelError(f"{name} must be a built module, or a function from images to scores.")
    return found


def _load_script(path: Path) -> tuple[Any, Sequence[object], torch.dtype]:
    # PyTorch no longer gives this a public name.
    from torch.jit._serialization import load

    module = load(path, "cpu").eval()
    dtypes = (each.dtype for each in module.parameters() if each.is_floating_point())
    return module, [None] * 4, next(dtypes, torch.float32)


def _load_exported(path: Path) -> tuple[Any, Sequence[object], torch.dtype]:
    from torch.export.passes import move_to_device_pass

    # Without this, torch falls back on plain pickle.
    with mock.patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"), path.open("rb") as file:
        program = move_to_device_pass(torch.export.load(file), "cpu")
    signature = program.graph_signature
    inputs = [
        each.meta["val"] for each in program.graph.nodes if each.name in signature.user_inputs
    ]
    if len(inputs) != 1 or getattr(inputs[0], "ndim", 0) != 4:
        raise ModelError(f"{path} must take one batch of images, and nothing else.")
    if any(map(_is_training, program.graph.nodes)):
        raise ModelError(f"{path} was exported in training mode: call eval(), and export it again.")
    return program.module(), list(inputs[0].shape), inputs[0].dtype


def _is_training(node: torch.fx.Node) -> bool:
    """Such a step would make an answer depend on chance, or on the rest of its batch."""
    schema = getattr(node.target, "_schema", None)
    given = (
        dict(zip((each.name for each in schema.arguments), node.args, strict=False))
        if schema
        else {}
    )
    return bool(given.get("training") or (given.get("train") and given.get("p")))
