"""Loads the source model and the generic extractors, with their preprocessing and class names."""

import copy
import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import timm
import torch
from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_model_data_config
from timm.models import load_state_dict
from torch import nn

from acclimate.errors import ModelError, first_line
from acclimate.labels import Labels
from acclimate.networks import Backbone, Classifier, PlainClassifier, TimmClassifier
from acclimate.preprocessing import Preprocessing

PathLike: TypeAlias = str | os.PathLike[str]

_DINOV2_SIZE = (224, 224)


@dataclass(frozen=True)
class Model:
    name: str
    network: nn.Module
    preprocessing: Preprocessing

    @property
    def is_timm(self) -> bool:
        return not isinstance(self.network, PlainClassifier)

    @cached_property
    def fingerprint(self) -> str:
        """Follows from the weights and the preprocessing, whatever name or file they came in."""
        digest = hashlib.sha256(json.dumps(astuple(self.preprocessing)).encode())
        for _, tensor in sorted(self.network.state_dict().items()):
            digest.update(tensor.flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()[:32]


@dataclass(frozen=True)
class SourceModel(Model):
    network: Classifier
    labels: Labels
    width: int
    """Of the features that the head takes."""


def load_source(
    model: PathLike | nn.Module,
    *,
    checkpoint: PathLike | None = None,
    labels: PathLike | Sequence[str] | None = None,
    preprocessing: Preprocessing | None = None,
) -> SourceModel:
    if isinstance(model, nn.Module):
        if checkpoint:
            raise ModelError("A checkpoint goes with an architecture's name, not with a module.")
        # Engines cast and move weights, and the caller's module must stay as it is.
        name, module = type(model).__name__, copy.deepcopy(model).cpu().float()
    elif checkpoint:
        name, module = os.fspath(model), _load_checkpoint(os.fspath(model), Path(checkpoint))
    else:
        name, module = os.fspath(model), _create(os.fspath(model), pretrained=True)

    is_timm = hasattr(module, "pretrained_cfg") and hasattr(module, "forward_head")
    if is_timm and not module.num_classes:
        raise ModelError(f"{name} has no classification head: choose a classifier as the model.")
    network = TimmClassifier(module) if is_timm else PlainClassifier(module)
    preprocessing = preprocessing or (_read_preprocessing(module) if is_timm else Preprocessing())
    class_count, width = _probe_classifier(name, network.eval(), preprocessing)

    if labels is None:
        known = read_labels(module) if is_timm and not checkpoint else None
        names = known or Labels([str(index) for index in range(class_count)])
    elif isinstance(labels, str | os.PathLike):
        names = Labels.read(labels)
    else:
        names = Labels([str(label) for label in labels])
    if len(names) != class_count:
        raise ModelError(
            f"{name} has {class_count} classes but {len(names)} labels were given: "
            "give one name for each class, in the order of the model's outputs."
        )
    return SourceModel(name, network, preprocessing, names, width)


def load_generics(models: PathLike | Sequence[PathLike]) -> list[Model]:
    return list(map(load_generic, [models] if isinstance(models, str | os.PathLike) else models))


def load_generic(model: PathLike) -> Model:
    name = os.fspath(model)
    module = _create(name, pretrained=True)
    module.reset_classifier(0)
    preprocessing = _read_preprocessing(module)
    if "dinov2" in module.pretrained_cfg.get("architecture", name):
        # Its native 518 px cost seven times as much.
        module.set_input_size(img_size=_DINOV2_SIZE)
        preprocessing = replace(preprocessing, size=_DINOV2_SIZE)
    return Model(name, Backbone(module).eval(), preprocessing)


def _create(name: str, **options: Any) -> Any:
    path = Path(name).expanduser()
    if (path / "config.json").is_file():
        timm_name = f"local-dir:{path}"
    elif name.startswith(("hf-hub:", "local-dir:")) or timm.is_model(name):
        timm_name = name
    elif path.is_file():
        raise ModelError(
            f"{name} is a file: give it as the checkpoint, with its timm architecture as the model."
        )
    elif path.is_dir() or os.sep in name:
        raise ModelError(f"{name} is not a timm folder: give one with config.json and the weights.")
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
            advice = "check its files, or that huggingface.co can be reached"
        raise ModelError(f"Cannot load {name} ({first_line(error)}): {advice}.") from error


def _load_checkpoint(architecture: str, path: Path) -> Any:
    if not path.is_file():
        raise ModelError(f"The checkpoint {path} does not exist: check its path.")
    try:
        weights = load_state_dict(str(path), weights_only=True)
    except Exception as error:  # Unpickling fails with nearly every type.
        raise ModelError(
            f"{path} is not a safetensors file or a plain state dict: "
            "save it with torch.save(model.state_dict(), path)."
        ) from error
    module = _create(architecture, pretrained=False)
    heads = module.pretrained_cfg["classifier"]
    head = weights.get(f"{heads if isinstance(heads, str) else heads[0]}.weight")
    if head is not None:
        module = _create(architecture, pretrained=False, num_classes=len(head))
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        raise ModelError(
            f"The weights in {path} do not fit {architecture}: "
            "give the timm architecture that they were trained with."
        ) from error
    return module


def _read_preprocessing(module: nn.Module) -> Preprocessing:
    return Preprocessing.from_timm(resolve_model_data_config(module))


def read_labels(module: Any) -> Labels | None:
    config = module.pretrained_cfg
    names = config.get("label_names")
    if names and len(names) == module.num_classes:
        descriptions = config.get("label_descriptions")
        if isinstance(descriptions, dict):
            return Labels(names, [[descriptions.get(name, name)] for name in names])
        return Labels(names)
    subset = infer_imagenet_subset(module)
    if not subset:
        return None
    imagenet = ImageNetInfo(subset)
    described = {id_: imagenet.label_name_to_description(id_) for id_ in imagenet.label_names()}
    return Labels(
        [words.split(", ")[0] for words in described.values()],
        [[id_, words, *words.split(", ")[1:]] for id_, words in described.items()],
    )


def _probe_classifier(
    name: str, network: nn.Module, preprocessing: Preprocessing
) -> tuple[int, int]:
    """Counts the model's classes and features, and fails now if it cannot take its input."""
    shape = (2, len(preprocessing.mean), *preprocessing.size)
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    try:
        with torch.no_grad():
            outputs, features = network(noise)
    except (RuntimeError, AssertionError, TypeError, ValueError) as error:
        raise ModelError(
            f"{name} fails on a batch of shape {shape} ({first_line(error)}): "
            "give the preprocessing that it was trained with."
        ) from error
    if outputs.shape[1] < 2:
        raise ModelError(f"{name} has a single output: give a model with one logit a class.")
    if isinstance(network, PlainClassifier):
        sums_to_one = torch.allclose(outputs.sum(1), torch.ones(2))
        network.ends_in_softmax = sums_to_one and bool((outputs >= 0).all())
    return outputs.shape[1], features.shape[1]
