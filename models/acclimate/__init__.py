"""Keeps an image classifier accurate when its inputs drift, with no labels."""

import importlib
from typing import TYPE_CHECKING, Any

from acclimate.errors import (
    AcclimateError,
    BadImagesError,
    FeedbackError,
    ImageError,
    LabelError,
    ModelError,
    SettingError,
    StateError,
    TooManyStreamsError,
    UnknownStreamError,
)

if TYPE_CHECKING:
    from acclimate.adapter import Adapter
    from acclimate.predictions import ClassScore, Neighbour, Prediction
    from acclimate.preprocessing import Preprocessing
    from acclimate.stream import StreamInfo

__all__ = [
    "AcclimateError",
    "Adapter",
    "BadImagesError",
    "ClassScore",
    "FeedbackError",
    "ImageError",
    "LabelError",
    "ModelError",
    "Neighbour",
    "Prediction",
    "Preprocessing",
    "SettingError",
    "StateError",
    "StreamInfo",
    "TooManyStreamsError",
    "UnknownStreamError",
]

# Imported on first use, so that the command line and a remote replay never wait for torch.
_NEEDS_TORCH = {
    "Adapter": "adapter",
    "ClassScore": "predictions",
    "Neighbour": "predictions",
    "Prediction": "predictions",
    "Preprocessing": "preprocessing",
    "StreamInfo": "stream",
}


def __getattr__(name: str) -> Any:
    if name not in _NEEDS_TORCH:
        raise AttributeError(f"module 'acclimate' has no attribute {name!r}")
    return getattr(importlib.import_module(f"acclimate.{_NEEDS_TORCH[name]}"), name)


def __dir__() -> list[str]:
    return __all__
