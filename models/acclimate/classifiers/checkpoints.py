"""Checkpoints of timm and torchvision architectures, and what they say of the training."""

import argparse
import logging
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
import torchvision
from timm.data import resolve_data_config
from torch import nn

from acclimate.classifiers import heads, timm_models
from acclimate.classifiers.loaded import FIELDS, LoadedModel
from acclimate.classifiers.networks import PlainClassifier
from acclimate.classifiers.state_dicts import (
    BARE,
    Copy,
    edit_checkpoint,
    find_copies,
    find_largest,
    read_checkpoint,
)
from acclimate.errors import ModelError, SettingError, abridge, first_line
from acclimate.imaging.preprocessing import Preprocessing

logger = logging.getLogger(__name__)

TORCHVISION = "torchvision:"
# In timm's order, which takes the moving average where there is one.
_USUAL_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model", "model_state_dict")
# From the options of timm's train.py to those of `create_model`.
_BUILT_WITH = {"gp": "global_pool", "in_chans": "in_chans", "bn_eps": "bn_eps"}
# These rescale their input if they began from torchvision's weights, as nearly all do.
_INCEPTIONS = {"transform_input": True, "aux_logits": False, "init_weights": False}
_AUXILIARY = ("AuxLogits.", "aux1.", "aux2.")


def load_checkpoint(
    architecture: str, path: Path, key: str | None, activation: str | None
) -> LoadedModel:
    saved, misfit = read_checkpoint(path), None
    args = saved.get("args")
    args = vars(args) if isinstance(args, argparse.Namespace) else args
    args = args if isinstance(args, dict) else {}
    name = _settle_architecture(architecture, args.get("model") or saved.get("arch"), path)
    options = _read_build_options(args)
    for module, head in _build_candidates(name, options):
        own = module.state_dict()
        wanted = [n for n in own if not n.startswith(f"{head}.") and "num_batches" not in n]
        if not (copies := find_copies(saved, wanted, head)):
            misfit = misfit or _describe_misfit(find_largest(saved), own)
            continue
        weights = copies[chosen := _choose_copy(copies, key, path)].weights
        if is_timm := hasattr(module, "pretrained_cfg"):
            if name == "inception_v3" and not args:
                raise ModelError(
                    f"{path} fits the inception_v3 of timm and of torchvision, which answer "
                    "differently: give inception_v3.tv_in1k (timm) or torchvision:inception_v3."
                )
            if (last := weights.get(f"{head}.weight")) is not None:
                options["num_classes"] = len(last)
                module = timm_models.create(name, pretrained=False, **options)
        else:
            weights = {n: each for n, each in weights.items() if not n.startswith(_AUXILIARY)}
        heads.fit_first_layer(module, weights)
        old = module.get_submodule(head)
        module.set_submodule(
            head, heads.fit_head(old, heads.select(weights, f"{head}."), activation)
        )
        try:
            module.load_state_dict(weights)
        except RuntimeError:
            misfit = _describe_misfit(weights, module.state_dict())
            continue
        words = _describe_choice(path, chosen, copies)
        if assumed := heads.name_activation(module.get_submodule(head)):
            words += f"; {assumed} between the head's layers, which --head-activation can change"
        write = partial(_write_checkpoint, path, wanted, head, chosen)
        if not is_timm:
            network = PlainClassifier(module)
            loaded = LoadedModel(
                "torchvision", network, Preprocessing(), words, stated=(), write=write
            )
            # Where they say nothing, timm's defaults would take the place of torchvision's.
            args = {"interpolation": loaded.preprocessing.interpolation} | args
            return _apply_args(loaded, args, module, path)
        # The architecture's class names are those of other weights, and so is its preprocessing.
        stated = FIELDS if "." in architecture or Path(architecture).is_dir() else ()
        loaded = replace(
            timm_models.describe(name, module),
            weights=words,
            labels=None,
            stated=stated,
            write=write,
        )
        return _apply_args(loaded, args, module, path)
    raise ModelError(
        f"The weights in {path} do not fit {architecture}, which {misfit}: give the timm or "
        "torchvision architecture that they were trained with, or export the whole model."
    )


@torch.no_grad()
def _write_checkpoint(
    path: Path, wanted: Sequence[str], head: str, chosen: str, trained: nn.Module, folder: Path
) -> Path:
    """A copy of the file, with the trained weights in the place of those that were served."""
    new = trained.state_dict()
    with edit_checkpoint(
        written := shutil.copyfile(path, folder / f"adapted-{path.name}")
    ) as saved:
        for name, tensor in find_copies(saved, wanted, head)[chosen].weights.items():
            tensor.copy_(new.get(name, tensor))
    return written


def _build_candidates(name: str, options: Mapping[str, Any]) -> Iterator[tuple[nn.Module, str]]:
    """Each with the name of its head. Both libraries have a resnet18, and an efficientnet_b0."""
    plain = name.removeprefix(TORCHVISION).lower()
    is_torchvisions = plain in torchvision.models.list_models(torchvision.models)
    if name.startswith(TORCHVISION) and not is_torchvisions:
        raise ModelError(f"torchvision has no classifier named {plain}.")
    if not name.startswith(TORCHVISION) and (timm.is_model(name) or not is_torchvisions):
        module = timm_models.create(name, pretrained=False, **options)
        head = module.pretrained_cfg["classifier"]
        yield module, head if isinstance(head, str) else head[0]
    if is_torchvisions:
        is_inception = plain in ("inception_v3", "googlenet")
        module = torchvision.models.get_model(plain, **_INCEPTIONS if is_inception else {})
        yield module, next(n for n in ("fc", "classifier", "head", "heads") if hasattr(module, n))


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


def _choose_copy(copies: Mapping[str, Copy], key: str | None, path: Path) -> str:
    if key in copies:
        return str(key)
    usual = [each for each in _USUAL_KEYS if each in copies]
    if key is None and (len(copies) == 1 or usual):
        return (usual or list(copies))[0]
    fault = "several sets of weights" if key is None else f"no weights that fit under {key!r}"
    raise ModelError(f"{path} holds {fault}: give --checkpoint-key as {' or '.join(copies)}.")


def _describe_misfit(found: Mapping[str, Any], wanted: Mapping[str, Any]) -> str:
    for name, each in found.items():
        if name not in wanted:
            return f"has no {name}"
        if (shape := getattr(each, "shape", ())) != wanted[name].shape:
            return f"has {name} in the shape {list(wanted[name].shape)}, not {list(shape)}"
    return f"needs {next(iter(wanted.keys() - found.keys()), 'other tensors')}"


def _describe_choice(path: Path, key: str, copies: Mapping[str, Copy]) -> str:
    words = path.name if key == BARE else f"{path.name}, under {key}"
    if "ema" in key.casefold():
        words += " (the EMA copy)"
    if ignored := copies[key].ignored:
        words += f", without {abridge(ignored)}"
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
