"""timm names and timm folders."""

import os
from collections.abc import Mapping
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import timm
from timm.data import resolve_model_data_config
from torch import nn

from acclimate.classifiers.class_names import read_timm_labels
from acclimate.classifiers.labels import Labels
from acclimate.classifiers.loaded import LoadedModel, is_on_hub, list_stated
from acclimate.classifiers.networks import TimmClassifier
from acclimate.errors import ModelError, first_line
from acclimate.imaging.preprocessing import Preprocessing


def describe(name: str, module: Any) -> LoadedModel:
    if not module.num_classes:
        raise ModelError(f"{name} has no classification head: choose a classifier as the model.")
    network, head = TimmClassifier(module), module.get_classifier()
    return LoadedModel(
        "timm",
        network,
        read_preprocessing(module),
        weights=Path(name).name,
        labels=read_labels(module),
        gives_logits=type(head) is nn.Linear,
    )


def load(name: str, config: Mapping[str, Any]) -> LoadedModel:
    """`config` is the model's config.json, if it has one. timm would fill its gaps in silence."""
    loaded = describe(name, module := create(name, pretrained=True))
    if config:
        return replace(loaded, stated=list_stated(config.get("pretrained_cfg", config)))
    tag = module.pretrained_cfg.get("tag")
    return replace(loaded, weights=f"{name}.{tag}") if tag and "." not in name else loaded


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
            f"{name} is a file: give it as the checkpoint, with its architecture as the model."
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
