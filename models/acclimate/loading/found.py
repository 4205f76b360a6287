"""What each kind of model file yields, and the config by which its kind is known."""

import json
import logging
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

logger = logging.getLogger(__name__)

Origin = Literal["timm", "transformers", "onnx", "module"]


@dataclass(frozen=True)
class Found:
    origin: Origin
    network: Classifier
    preprocessing: Preprocessing
    labels: Labels | None = None
    is_preprocessing_assumed: bool = False

    def settle_preprocessing(self, name: str, changes: Mapping[str, Any]) -> Preprocessing:
        settled = self.preprocessing.change(changes)
        if self.is_preprocessing_assumed and not {"mean", "std"} <= changes.keys():
            logger.warning(
                "%s does not say how its images are prepared, so it gets %s. "
                "Give --preprocessing if it was trained otherwise.",
                name,
                settled,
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
