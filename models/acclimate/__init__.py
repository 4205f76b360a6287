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
    RequestError,
    SettingError,
    StateError,
    TooManyStreamsError,
    UnknownStreamError,
)
from acclimate.types import ClassScore, ModelInfo, Neighbour, Prediction, Signals, StreamInfo

if TYPE_CHECKING:
    from acclimate.adapter import Adapter
    from acclimate.client import AsyncClient, Client
    from acclimate.imaging.preprocessing import Preprocessing

__all__ = [
    "AcclimateError",
    "Adapter",
    "AsyncClient",
    "BadImagesError",
    "ClassScore",
    "Client",
    "FeedbackError",
    "ImageError",
    "LabelError",
    "ModelError",
    "ModelInfo",
    "Neighbour",
    "Prediction",
    "Preprocessing",
    "RequestError",
    "SettingError",
    "Signals",
    "StateError",
    "StreamInfo",
    "TooManyStreamsError",
    "UnknownStreamError",
]

# Imported on first use, so that a client needs no torch, and an adapter no httpx.
_SLOW_TO_IMPORT = {
    "Adapter": "adapter",
    "AsyncClient": "client",
    "Client": "client",
    "Preprocessing": "imaging.preprocessing",
}


def __getattr__(name: str) -> Any:
    if name not in _SLOW_TO_IMPORT:
        raise AttributeError(f"module 'acclimate' has no attribute {name!r}")
    return getattr(importlib.import_module(f"acclimate.{_SLOW_TO_IMPORT[name]}"), name)


def __dir__() -> list[str]:
    return __all__
