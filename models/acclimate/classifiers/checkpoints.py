"""Checkpoints of timm architectures: which weights they hold, and what they say of the training."""

import argparse
import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
from timm.data import resolve_data_config
from timm.models import clean_state_dict
from torch import Tensor, nn

from acclimate.classifiers import timm_models
from acclimate.classifiers.loaded import FIELDS, LoadedModel
from acclimate.errors import ModelError, SettingError, first_line
from acclimate.imaging.preprocessing import Preprocessing

logger = logging.getLogger(__name__)

type Weights = dict[str, Any]

# In timm's order, which takes the moving average where there is one.
_USUAL_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model", "model_state_dict")
_BARE = "."
_DEEPEST_KEY = 2
# From the options of timm's train.py to those of `create_model`.
_BUILT_WITH = {"gp": "global_pool", "in_chans": "in_chans", "bn_eps": "bn_eps"}


def load_checkpoint(architecture: str, path: Path, key: str | None) -> LoadedModel:
    saved = _read(path)
    args = saved.get("args")
    args = vars(args) if isinstance(args, argparse.Namespace) else args
    args = args if isinstance(args, dict) else {}
    name = _settle_architecture(architecture, args.get("model") or saved.get("arch"), path)
    options = _read_build_options(args)
    module = timm_models.create(name, pretrained=False, **options)
    copies = _find_copies(saved, module)
    key = _choose_copy(copies, key, path)

    heads = module.pretrained_cfg["classifier"]
    head = copies[key].get(f"{heads if isinstance(heads, str) else heads[0]}.weight")
    if head is not None:
        module = timm_models.create(name, pretrained=False, **options | {"num_classes": len(head)})
    try:
        module.load_state_dict(copies[key])
    except RuntimeError as error:
        raise ModelError(
            f"The weights in {path} do not fit {architecture}, which "
            f"{_describe_misfit(copies[key], module.state_dict())}: give the timm architecture "
            "that they were trained with, or save the built model as a timm folder."
        ) from error

    # The architecture's class names are those of other weights, and so is its preprocessing.
    loaded = replace(
        timm_models.describe(name, module),
        weights=_describe_choice(path, key, copies),
        labels=None,
        stated=FIELDS if "." in architecture or Path(architecture).is_dir() else (),
    )
    return _apply_args(loaded, args, module, path)


def _read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise ModelError(f"The checkpoint {path} does not exist: check its path.")
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals([argparse.Namespace]):
            return dict(torch.load(path, "cpu", weights_only=True))
    except Exception as error:  # Unpickling fails with nearly every type.
        raise ModelError(
            f"{path} is not a safetensors file or a plain state dict: "
            "save it with torch.save(model.state_dict(), path)."
        ) from error


def _settle_architecture(given: str, trained: object, path: Path) -> str:
    """Some pairs, such as efficientnet_b0 and tf_efficientnet_b0, take each other's weights."""
    if not (isinstance(trained, str) and timm.is_model(trained) and timm.is_model(given)):
        return given
    if trained.partition(".")[0] != given.partition(".")[0]:
        raise ModelError(
            f"{path} says that it is a {trained}: give that as the model, not {given}."
        )
    return given if "." in given else trained


def _read_build_options(args: Mapping[str, Any]) -> dict[str, Any]:
    if "model_kwargs" not in args and "gp" not in args:
        return {}
    options = {ours: args[theirs] for theirs, ours in _BUILT_WITH.items() if args.get(theirs)}
    if isinstance(size := args.get("input_size"), list | tuple):
        options.setdefault("in_chans", size[0])
    return options | dict(args.get("model_kwargs") or {})


def _find_copies(saved: Mapping[str, Any], module: nn.Module) -> dict[str, Weights]:
    """Every set of weights, by the key and the prefix that it is under."""
    wanted = [name for name in module.state_dict() if not name.endswith("num_batches_tracked")]
    copies, misfits = dict[str, Weights](), dict[str, Any]()
    for key, held in _list_state_dicts(saved, "", _DEEPEST_KEY):
        weights = clean_state_dict({str(name): each for name, each in held.items()})
        starts = {name.removesuffix(wanted[0]) for name in weights if name.endswith(wanted[0])}
        prefixes = sorted(p for p in starts if all(p + name in weights for name in wanted))
        for prefix in prefixes:
            others = tuple(each for each in prefixes if each and not prefix.startswith(each))
            # A tensor of no copy stays, to be refused: it may be a layer that changes the answers.
            copies[f"{key}.{prefix if len(prefixes) > 1 else ''}".strip(".") or _BARE] = {
                name.removeprefix(prefix): each
                for name, each in weights.items()
                if not (name.startswith(others) or name.endswith("n_averaged"))
                and (name.startswith(prefix) or "" not in prefixes)
            }
        if len(weights) > len(misfits):
            misfits = weights
    return copies or {_BARE: misfits}


def _list_state_dicts(
    saved: object, key: str, depth: int
) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    if isinstance(saved, Mapping) and depth >= 0:
        if any(isinstance(each, Tensor) for each in saved.values()):
            yield key, saved
        for name, each in saved.items():
            yield from _list_state_dicts(each, f"{key}.{name}", depth - 1)


def _choose_copy(copies: Mapping[str, Weights], key: str | None, path: Path) -> str:
    if key in copies:
        return str(key)
    usual = [each for each in _USUAL_KEYS if each in copies]
    if key is None and (len(copies) == 1 or usual):
        return (usual or list(copies))[0]
    fault = "several sets of weights" if key is None else f"no weights that fit under {key!r}"
    raise ModelError(f"{path} holds {fault}: give --checkpoint-key as {' or '.join(copies)}.")


def _describe_misfit(found: Weights, wanted: Weights) -> str:
    for name, each in found.items():
        if name not in wanted:
            return f"has no {name}"
        if (shape := getattr(each, "shape", ())) != wanted[name].shape:
            return f"has {name} in the shape {list(wanted[name].shape)}, not {list(shape)}"
    return f"needs {next(iter(wanted.keys() - found.keys()), 'other tensors')}"


def _describe_choice(path: Path, key: str, copies: Mapping[str, Weights]) -> str:
    words = path.name if key == _BARE else f"{path.name}, under {key}"
    if "ema" in key.casefold():
        words += " (the EMA copy)"
    if others := [each for each in copies if each != key]:
        words += f"; --checkpoint-key can choose {' or '.join(others)}"
    return words


def _apply_args(
    loaded: LoadedModel, args: Mapping[str, Any], module: nn.Module, path: Path
) -> LoadedModel:
    """timm's train.py saves every option, with None where it used the architecture's."""
    args = dict(args)
    try:
        # DeiT's script, and then torchvision's.
        if isinstance(side := args.get("input_size"), int):
            args |= {"img_size": side, "input_size": None}
        if (side := args.get("val_crop_size")) and (resized := args.get("val_resize_size", side)):
            args |= {"img_size": side} | ({"crop_pct": side / resized} if resized != side else {})
        preprocessing = Preprocessing.from_timm(resolve_data_config(args, model=module))
    except (AssertionError, TypeError, ValueError, SettingError) as error:
        logger.warning("The args in %s cannot be used (%s).", path, first_line(error))
        return replace(loaded, stated=())
    is_timms = args.keys() >= {"img_size", "mean", "std", "crop_pct", "interpolation"}
    stated = FIELDS if is_timms else [field for field in FIELDS[1:] if args.get(field)]
    size = ["size"] if args.get("img_size") or args.get("input_size") else []
    return replace(loaded, preprocessing=preprocessing, stated={*loaded.stated, *stated, *size})
