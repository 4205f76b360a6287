"""Loads the source model and the generic extractors, with their preprocessing and class names."""

import contextlib
import copy
import hashlib
import importlib
import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from acclimate.classifiers import programs, timm_models
from acclimate.classifiers.black_box import BlackBox
from acclimate.classifiers.checkpoints import TORCHVISION, load_checkpoint
from acclimate.classifiers.class_names import add_aliases
from acclimate.classifiers.external import ExternalModel
from acclimate.classifiers.label_files import read_names
from acclimate.classifiers.labels import Labels
from acclimate.classifiers.loaded import LoadedModel, Origin, Write, read_config
from acclimate.classifiers.networks import Backbone, Classifier, PlainClassifier
from acclimate.classifiers.outputs import Outputs
from acclimate.classifiers.probing import probe_classifier
from acclimate.errors import ModelError
from acclimate.imaging.preprocessing import Preprocessing
from acclimate.options import EXTERNAL, ModelOptions, PathLike, hide_password

_DINOV2_SIZE = (224, 224)
_IMPORTED = re.compile(r"[A-Za-z_][\w.]+:[A-Za-z_][\w.]*")
# Of an external model's images, only thumbnails are made. Stores hold this, in its fingerprint.
_THUMBNAIL = Preprocessing(size=(128, 128), crop_pct=1)
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pth")


@dataclass(frozen=True)
class Model:
    name: str
    network: nn.Module
    preprocessing: Preprocessing
    origin: Origin
    version: str | None = field(default=None, kw_only=True)
    """The user's word for weights that cannot be seen."""

    @property
    def black_box(self) -> BlackBox | None:
        inner = getattr(self.network, "model", None)
        return inner if isinstance(inner, BlackBox) else None

    @cached_property
    def fingerprint(self) -> str:
        """Follows from the weights and the preprocessing, whatever name or file they came in."""
        # Stores hold this, so a setting that was added later counts only where it is used.
        settings = [each for each in astuple(self.preprocessing) if each != "rgb"]
        digest = hashlib.sha256(json.dumps(settings + [self.version] * bool(self.version)).encode())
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
    write: Write | None = None


def load_source(options: ModelOptions) -> SourceModel:
    """A mapping as `preprocessing` changes only those fields of the model's own."""
    model, checkpoint, checkpoint_key = options.model, options.checkpoint, options.checkpoint_key
    if checkpoint_key and not checkpoint:
        raise ModelError("--checkpoint-key chooses weights inside a --checkpoint: give one.")
    if model == EXTERNAL:
        return _describe_external(options)
    name = hide_password(os.fspath(model)) if isinstance(model, str | os.PathLike) else None
    if name and _IMPORTED.fullmatch(name) and not name.startswith(TORCHVISION):
        model = programs.import_model(name)
    if callable(model):
        name = name or getattr(model, "__name__", type(model).__name__)
        loaded = _adopt(model, checkpoint)
    elif checkpoint:
        path = Path(checkpoint).expanduser()
        loaded = load_checkpoint(os.fspath(model), path, checkpoint_key, options.head_activation)
    else:
        loaded = _find(os.fspath(model), options)
    assert name is not None
    if loaded.origin == "remote":
        name = name.partition("/models/")[2].partition("/")[0]
    stating = Path(checkpoint).name if checkpoint else name
    settled, assumed = loaded.settle_preprocessing(stating, options.preprocessing)
    settled, (reading, class_count, width) = _probe(name, loaded, settled, options.outputs)

    if options.labels is None:
        names = loaded.labels or Labels([str(index) for index in range(class_count)])
        if reading.is_single and len(names) == 1:
            names = Labels([f"not {names.names[0]}", names.names[0]])
    else:
        names = add_aliases(read_names(options.labels, class_count))
    if len(names) != class_count:
        raise ModelError(
            f"{name} has {class_count} classes but {len(names)} labels were given: "
            "give one name for each class, in the order of the model's outputs."
        )
    return SourceModel(
        *(name, loaded.network, settled, loaded.origin, names, width, reading, loaded.weights),
        assumed,
        loaded.write,
        version=options.model_version,
    )


def _probe(
    name: str, loaded: LoadedModel, preprocessing: Preprocessing, kind: str
) -> tuple[Preprocessing, tuple[Outputs, int, int]]:
    """With one mean and std, only a trial can tell whether the model takes grey images."""
    try:
        return preprocessing, probe_classifier(name, loaded, preprocessing, kind)
    except ModelError:
        mean, std = preprocessing.mean, preprocessing.std
        if len(mean) > 1 and len({*mean}) == len({*std}) == 1:
            grey = replace(preprocessing, mean=mean[:1], std=std[:1])
            with contextlib.suppress(ModelError):
                return grey, probe_classifier(name, loaded, grey, kind)
        raise


def _describe_external(options: ModelOptions) -> SourceModel:
    if options.labels is None:
        raise ModelError("An external model needs --labels, in the order of its scores.")
    if unused := [n for n in ("checkpoint", "preprocessing") if getattr(options, n)]:
        raise ModelError(f"acclimate does not run an external model: leave --{unused[0]} out.")
    if len(names := add_aliases(read_names(options.labels, None))) < 2:
        raise ModelError("An external model needs at least two labels.")
    network = PlainClassifier(ExternalModel(len(names)))
    return SourceModel(
        *(EXTERNAL, network, _THUMBNAIL, "external", names, len(names), Outputs()),
        weights=f"version {options.model_version}" if options.model_version else "the caller's",
        assumed=[],
        version=options.model_version,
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


def _adopt(given: Callable[..., Any], checkpoint: PathLike | None) -> LoadedModel:
    if checkpoint:
        raise ModelError("A checkpoint goes with an architecture's name, not with a module.")
    if not isinstance(given, nn.Module):
        return programs.adopt_callable(given)
    # Engines cast and move weights, and the caller's module must stay as it is.
    module = copy.deepcopy(given).cpu().float()
    if hasattr(module, "pretrained_cfg") and hasattr(module, "forward_head"):
        return timm_models.describe(type(module).__name__, module)
    return LoadedModel(
        "module", PlainClassifier(module), Preprocessing(), "the module's own", stated=()
    )


def _find(name: str, options: ModelOptions) -> LoadedModel:
    if name.startswith(("http://", "https://")):
        from acclimate.classifiers import remote

        return remote.load(name, options.model_timeout)
    if name.startswith(TORCHVISION):
        raise ModelError(f"{name} is an architecture: give its weights as --checkpoint.")
    path = Path(name).expanduser()
    if kind := programs.find_format(path):
        return programs.load_file(path, kind)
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
