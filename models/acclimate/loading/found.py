"""What each kind of model file yields, and the config by which its kind is known."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from huggingface_hub import hf_hub_download

from acclimate.errors import ModelError, first_line
from acclimate.labels import Labels
from acclimate.networks import Classifier
from acclimate.preprocessing import Preprocessing

Origin = Literal["timm", "transformers", "onnx", "module"]


@dataclass(frozen=True)
class Found:
    origin: Origin
    network: Classifier
    preprocessing: Preprocessing
    labels: Labels | None = None
    needs_normalisation: bool = False
    """Whether the user must give `mean` and `std`. A wrong guess would spoil every answer."""

    def settle_preprocessing(self, name: str, changes: Mapping[str, Any]) -> Preprocessing:
        settled = self.preprocessing.change(changes)
        if self.needs_normalisation and not {"mean", "std"} <= changes.keys():
            raise ModelError(
                f"{name} does not say how its pixels are normalised: give `--preprocessing "
                "imagenet` for the mean and std of torchvision's models, or your own, as in "
                """`--preprocessing '{"mean": 0.5, "std": 0.5}'`."""
            )
        return settled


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
