"""Reads a checkpoint without running code of its own, and finds the sets of weights in it."""

import argparse
import contextlib
import mmap
import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from timm.models import clean_state_dict
from torch import Tensor

from acclimate.errors import ModelError

BARE = "."
_DEEPEST_KEY = 2
# Beside the model's own tensors, one with such a name may be a step that changes its answers.
_LAYER = re.compile(r"(mean|std)$|bias|temperature|scale|logit|threshold", re.IGNORECASE)


class _Inert:
    """Stands for any class or function that a pickle names."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _InertDict:
    """torch lets a pickle fill only the plain kinds of dict."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


@dataclass(frozen=True)
class Copy:
    """One set of a model's weights."""

    weights: dict[str, Any]
    ignored: Sequence[str] = ()
    """The tensors beside them that are no layer, such as a loss's class weights."""


def read_checkpoint(path: Path, *, in_place: bool = False) -> dict[str, Any]:
    """With `in_place`, writing to the tensors changes the file."""
    if not path.is_file():
        raise ModelError(f"The checkpoint {path} does not exist: check its path.")
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals([argparse.Namespace]):
            named = torch.serialization.get_unsafe_globals_in_checkpoint(path)
            stubs: list[Any] = [
                (_InertDict if "dict" in n[-4:].lower() else _Inert, n) for n in named
            ]
            with torch.serialization.safe_globals(stubs):
                saved = dict(torch.load(path, "cpu", weights_only=True, mmap=in_place))
        if not any(_list_state_dicts(saved, "", _DEEPEST_KEY)):
            raise ValueError("it holds no tensors")
        return saved
    except Exception as error:  # Unpickling fails with nearly every type.
        raise ModelError(
            f"{path} is not a safetensors file or a plain state dict, and its code is never run: "
            "save it with torch.save(model.state_dict(), path)."
        ) from error


@contextlib.contextmanager
def edit_checkpoint(path: Path) -> Iterator[dict[str, Any]]:
    """What is written to its tensors reaches the file, and all else in it stays as it is."""
    if path.suffix == ".safetensors":
        with safetensors.safe_open(path, "pt") as file:
            saved, notes = (
                {n: file.get_tensor(n).clone() for n in file.offset_keys()},
                file.metadata(),
            )
        yield saved
        safetensors.torch.save_file(saved, path, notes)
    else:
        # Its pickle may name classes that are not here, and so could not be written again.
        with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED):
            yield read_checkpoint(path, in_place=True)


def find_copies(saved: Mapping[str, Any], wanted: Sequence[str], head: str) -> dict[str, Copy]:
    """Every set of weights that has the `wanted` names, by the key and prefix that it is under."""
    copies = {}
    for key, weights in _list_state_dicts(saved, "", _DEEPEST_KEY):
        starts = {name.removesuffix(wanted[0]) for name in weights if name.endswith(wanted[0])}
        prefixes = sorted(p for p in starts if all(p + name in weights for name in wanted))
        for prefix in prefixes:
            others = tuple(each for each in prefixes if each and not prefix.startswith(each))
            own = {
                name: each
                for name, each in weights.items()
                if not (name.startswith(others) or name.endswith("n_averaged"))
                and (name.startswith(prefix) or "" not in prefixes)
            }
            name = f"{key}.{prefix if len(prefixes) > 1 else ''}".strip(".") or BARE
            copies[name] = _sort_out(own, prefix, head, {n.partition(".")[0] for n in wanted})
    return copies


def find_largest(saved: Mapping[str, Any]) -> dict[str, Any]:
    return max((each for _, each in _list_state_dicts(saved, "", _DEEPEST_KEY)), key=len)


def _sort_out(weights: Mapping[str, Any], prefix: str, head: str, layers: set[str]) -> Copy:
    own, beside, ignored = {}, {}, []
    for name, each in weights.items():
        if name.startswith(prefix) and (prefix or name.partition(".")[0] in layers):
            own[name.removeprefix(prefix)] = each
        elif not prefix and name.startswith(f"{head}."):
            own[name] = each
        elif _LAYER.search(name) or _is_in_layer(name, weights):
            beside[name] = each
        else:
            ignored.append(name)
    holders = {name.partition(".")[0] for name in beside}
    if len(holders) == 1 and not any(name.startswith(f"{head}.") for name in own):
        # A backbone with no head of its own, and a classifier beside it.
        beside = {f"{head}.{name.partition('.')[2]}": each for name, each in beside.items()}
    # Any other layer stays, to be refused.
    return Copy(own | beside, ignored)


def _is_in_layer(name: str, weights: Mapping[str, Any]) -> bool:
    stem = name.rpartition(".")[0]
    return getattr(weights.get(f"{stem}.weight"), "ndim", 0) > 1 or f"{stem}.bias" in weights


def _list_state_dicts(saved: object, key: str, depth: int) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(saved, Mapping) and depth >= 0:
        if any(isinstance(each, Tensor) for each in saved.values()):
            yield key, clean_state_dict({str(name): each for name, each in saved.items()})
        for name, each in saved.items():
            yield from _list_state_dicts(each, f"{key}.{name}", depth - 1)
