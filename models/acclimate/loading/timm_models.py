"""timm names, timm folders, and checkpoints of timm architectures."""

import os
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import timm
from timm.data import resolve_model_data_config
from timm.models import load_state_dict
from torch import nn

from acclimate.errors import ModelError, first_line
from acclimate.labels import Labels
from acclimate.loading.class_names import read_timm_labels
from acclimate.loading.found import Found, is_on_hub
from acclimate.networks import TimmClassifier
from acclimate.preprocessing import Preprocessing


def describe(name: str, module: Any) -> Found:
    if not module.num_classes:
        raise ModelError(f"{name} has no classification head: choose a classifier as the model.")
    return Found("timm", TimmClassifier(module), read_preprocessing(module), read_labels(module))


def read_preprocessing(module: nn.Module) -> Preprocessing:
    return Preprocessing.from_timm(resolve_model_data_config(module))


def read_labels(module: Any) -> Labels | None:
    return read_timm_labels(module.pretrained_cfg, module.num_classes)


def create(name: str, **options: Any) -> Any:
    path = Path(name).expanduser()
    if (path / "config.json").is_file():
        timm_name = f"local-dir:{path}"
    elif is_on_hub(name):
        timm_name = f"hf-hub:{name}"
    elif name.startswith(("hf-hub:", "local-dir:")) or timm.is_model(name):
        timm_name = name
    elif path.is_file():
        raise ModelError(
            f"{name} is a file: give it as the checkpoint, with its timm architecture as the model."
        )
    elif path.is_dir() or os.sep in name:
        raise ModelError(f"{name} is no model's folder: give one with config.json and the weights.")
    else:
        close = get_close_matches(name, timm.list_pretrained(), n=1)
        example = close[0] if close else "resnet50.a1_in1k"
        raise ModelError(
            f"Unknown model {name!r}: give a timm name such as {example}, or a folder."
        )
    try:
        return timm.create_model(timm_name, **options)
    except Exception as error:  # timm passes on whatever the hub, the disk or torch raised.
        tags = timm.list_pretrained(f"{name.partition('.')[0]}.*")
        if tags and "." in name and name not in tags:
            advice = f"use one of its weight tags, such as {tags[0]}"
        else:
            advice = "check that it is a timm model, and that huggingface.co can be reached"
        raise ModelError(f"Cannot load {name} ({first_line(error)}): {advice}.") from error


def load_checkpoint(architecture: str, path: Path) -> Found:
    if not path.is_file():
        raise ModelError(f"The checkpoint {path} does not exist: check its path.")
    try:
        weights = load_state_dict(str(path), weights_only=True)
    except Exception as error:  # Unpickling fails with nearly every type.
        raise ModelError(
            f"{path} is not a safetensors file or a plain state dict: "
            "save it with torch.save(model.state_dict(), path)."
        ) from error
    module = create(architecture, pretrained=False)
    weights = _unwrap(weights, module)
    heads = module.pretrained_cfg["classifier"]
    head = weights.get(f"{heads if isinstance(heads, str) else heads[0]}.weight")
    if head is not None:
        module = create(architecture, pretrained=False, num_classes=len(head))
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        strange = [name for name in weights if name not in module.state_dict()]
        example = f", which has no {strange[0]}" if strange else ""
        raise ModelError(
            f"The weights in {path} do not fit {architecture}{example}: "
            "give the timm architecture that they were trained with."
        ) from error
    # The architecture's class names are those of other weights.
    return replace(describe(architecture, module), labels=None)


def _unwrap(weights: dict[str, Any], module: nn.Module) -> dict[str, Any]:
    """Training loops save more than the weights, and wrappers put their name before each."""
    weights, first = weights.get("model_state_dict", weights), next(iter(module.state_dict()))
    prefixes = [name.removesuffix(first) for name in weights if name.endswith(first)]
    prefix = min(prefixes, key=len, default="")
    # Other keys stay, to be refused: they may be a second model, such as an average.
    return {name.removeprefix(prefix): each for name, each in weights.items()}
