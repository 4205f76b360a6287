"""Loads the source model and the generic extractors, with their preprocessing and class names."""

import copy
import hashlib
import importlib
import json
import os
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import nn

from acclimate.classifiers import timm_models
from acclimate.classifiers.checkpoints import load_checkpoint
from acclimate.classifiers.class_names import add_aliases
from acclimate.classifiers.label_files import read_names
from acclimate.classifiers.labels import Labels
from acclimate.classifiers.loaded import LoadedModel, Origin, read_config
from acclimate.classifiers.networks import Backbone, Classifier, PlainClassifier
from acclimate.classifiers.outputs import Outputs
from acclimate.classifiers.probing import probe_classifier
from acclimate.errors import ModelError
from acclimate.imaging.preprocessing import Preprocessing
from acclimate.options import ModelOptions, PathLike

_DINOV2_SIZE = (224, 224)
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pth")


@dataclass(frozen=True)
class Model:
    name: str
    network: nn.Module
    preprocessing: Preprocessing
    origin: Origin

    @cached_property
    def fingerprint(self) -> str:
        """Follows from the weights and the preprocessing, whatever name or file they came in."""
        digest = hashlib.sha256(json.dumps(astuple(self.preprocessing)).encode())
        weights = [
            tensor.flatten().view(torch.uint8).numpy().data
            for _, tensor in sorted(self.network.state_dict().items())
        ]
        if self.origin == "transformers":
            # Its releases rename layers, and stored streams must outlast an upgrade.
            weights.sort(key=lambda each: hashlib.sha256(each).digest())
        for each in weights:
            digest.update(each)
        return digest.hexdigest()[:32]


@dataclass(frozen=True)
class SourceModel(Model):
    network: Classifier
    labels: Labels
    width: int
    """Of the features that the head takes."""
    outputs: Outputs
    weights: str
    """Where they came from, in words."""
    assumed: list[str]
    """The fields of the preprocessing that neither the model's files nor the user gave."""


def load_source(options: ModelOptions) -> SourceModel:
    """A mapping as `preprocessing` changes only those fields of the model's own."""
    model, checkpoint, checkpoint_key = options.model, options.checkpoint, options.checkpoint_key
    if checkpoint_key and not checkpoint:
        raise ModelError("--checkpoint-key chooses weights inside a --checkpoint: give one.")
    if isinstance(model, nn.Module):
        name, loaded = type(model).__name__, _adopt(model, checkpoint)
    elif checkpoint:
        name = os.fspath(model)
        loaded = load_checkpoint(name, Path(checkpoint).expanduser(), checkpoint_key)
    else:
        loaded = _find(name := os.fspath(model))
    stating = Path(checkpoint).name if checkpoint else name
    settled, assumed = loaded.settle_preprocessing(stating, options.preprocessing)
    reading, class_count, width = probe_classifier(name, loaded, settled, options.outputs)

    if options.labels is None:
        names = loaded.labels or Labels([str(index) for index in range(class_count)])
    else:
        names = add_aliases(read_names(options.labels, class_count))
    if len(names) != class_count:
        raise ModelError(
            f"{name} has {class_count} classes but {len(names)} labels were given: "
            "give one name for each class, in the order of the model's outputs."
        )
    return SourceModel(
        name, loaded.network, settled, loaded.origin, names, width, reading, loaded.weights, assumed
    )


def load_generics(models: PathLike | Sequence[PathLike]) -> list[Model]:
    return list(map(load_generic, [models] if isinstance(models, str | os.PathLike) else models))


def load_generic(model: PathLike) -> Model:
    name = os.fspath(model)
    module = timm_models.create(name, pretrained=True)
    module.reset_classifier(0)
    preprocessing = timm_models.read_preprocessing(module)
    if "dinov2" in module.pretrained_cfg.get("architecture", name):
        # Its native 518 px cost seven times as much.
        module.set_input_size(img_size=_DINOV2_SIZE)
        preprocessing = replace(preprocessing, size=_DINOV2_SIZE)
    return Model(name, Backbone(module).eval(), preprocessing, "timm")


def _adopt(given: nn.Module, checkpoint: PathLike | None) -> LoadedModel:
    if checkpoint:
        raise ModelError("A checkpoint goes with an architecture's name, not with a module.")
    # Engines cast and move weights, and the caller's module must stay as it is.
    module = copy.deepcopy(given).cpu().float()
    if hasattr(module, "pretrained_cfg") and hasattr(module, "forward_head"):
        return timm_models.describe(type(module).__name__, module)
    return LoadedModel(
        "module", PlainClassifier(module), Preprocessing(), "the module's own", stated=()
    )


def _find(name: str) -> LoadedModel:
    path = Path(name).expanduser()
    if path.suffix.lower() == ".onnx":
        return _load_with_extra("onnx", path)
    exported = sorted(path.glob("*.onnx"))
    if exported and not any(each.suffix in _WEIGHT_SUFFIXES for each in path.iterdir()):
        raise ModelError(f"{name} holds an ONNX model: give its file, as in {exported[0]}.")
    if "model_type" in (config := read_config(name)):
        return _load_with_extra("transformers", str(path) if path.is_dir() else name)
    return timm_models.load(name, config)


def _load_with_extra(extra: str, model: PathLike) -> LoadedModel:
    try:
        loaded: LoadedModel = importlib.import_module(f"acclimate.classifiers.{extra}_models").load(
            model
        )
    except ModuleNotFoundError as error:
        needed = "transformers" if error.name == "transformers" else extra
        raise ModelError(
            f"{model} needs {error.name}: in the clone, run `pip install -e '.[{needed}]'`."
        ) from error
    return loaded
