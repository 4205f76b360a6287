"""What each kind of model file yields, and the config by which its kind is known."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from huggingface_hub import hf_hub_download

from acclimate.classifiers.labels import Labels
from acclimate.classifiers.networks import Classifier
from acclimate.errors import ModelError, SettingError, first_line
from acclimate.imaging.preprocessing import Preprocessing

type Origin = Literal[
    "timm", "torchvision", "transformers", "onnx", "torch", "module", "remote", "external"
]
type GivenPreprocessing = Preprocessing | Mapping[str, Any] | str | None
type Write = Callable[[Any, Path], Path]
"""Puts a trained copy of the model into a folder, in the form that it came in, and says where."""

FIELDS = tuple(Preprocessing().describe())
# With a wrong one of these, most answers are spoiled. The others have documented defaults.
_NEVER_ASSUMED = ("size", "mean", "std")


@dataclass(frozen=True)
class LoadedModel:
    origin: Origin
    network: Classifier
    preprocessing: Preprocessing
    weights: str
    """Where they came from, in words."""
    labels: Labels | None = None
    stated: Collection[str] = FIELDS
    """The fields of `preprocessing` that the model's files give. The rest are placeholders."""
    gives_logits: bool = False
    """Whether that is known without running it."""
    is_multi_label: bool = False
    write: Write | None = None

    def settle_preprocessing(
        self, name: str, given: GivenPreprocessing
    ) -> tuple[Preprocessing, list[str]]:
        """Also returns the fields that neither the files nor the user gave."""
        if isinstance(given, Preprocessing):
            return given, []
        changes = self._expand(given) if isinstance(given, str) else given or {}
        settled = self.preprocessing.change(changes)
        assumed = [field for field in FIELDS if field not in (*self.stated, *changes)]
        if missing := [field for field in _NEVER_ASSUMED if field in assumed]:
            raise ModelError(
                f"{name} does not state the {', '.join(missing)} of its preprocessing, and a guess "
                "could spoil every answer. Give `--preprocessing imagenet` if you evaluate with "
                "torchvision's Resize(256), CenterCrop(224) and ImageNet's mean and std, or else "
                "your own values in the place of these (in Python, as preprocessing=): "
                f"--preprocessing '{json.dumps(settled.describe())}'"
            )
        return settled, assumed

    def _expand(self, shorthand: str) -> dict[str, Any]:
        if shorthand.casefold() != "imagenet":
            raise SettingError(
                f"Unknown preprocessing {shorthand!r}: give its fields, or imagenet."
            )
        recipe = asdict(Preprocessing())
        return {n: recipe[n] for n in FIELDS if n in ("mean", "std") or n not in self.stated}


def list_stated(config: Mapping[str, Any]) -> list[str]:
    """The fields that a timm config gives. Given the main ones, timm settles the rest."""
    stated = [field for field in FIELDS if config.get("input_size" if field == "size" else field)]
    return list(FIELDS) if set(stated) >= set(_NEVER_ASSUMED) else stated


def is_multi_label(config: Mapping[str, Any]) -> bool:
    return config.get("problem_type") == "multi_label_classification"


def is_on_hub(name: str) -> bool:
    """`owner/model`, unless it reads as a path into a folder that is here."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not Path(name).parent.exists()


def read_config(name: str) -> dict[str, Any]:
    """The config.json of a folder or of a model on the Hugging Face hub; empty for the rest."""
    path = Path(name).expanduser() / "config.json"
    try:
        if is_on_hub(name):
            path = Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # The hub's client passes on whatever HTTP or the disk raised.
        raise ModelError(
            f"{name} is not a folder here, and cannot be fetched from huggingface.co "
            f"({type(error).__name__}): check the name, the connection and any token."
        ) from error
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (OSError, ValueError, TypeError) as error:
        raise ModelError(f"Cannot read {path} ({first_line(error)}).") from error
