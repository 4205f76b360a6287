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
    ModelServerError,
    RequestError,
    ScoresError,
    SettingError,
    StateError,
    TooManyStreamsError,
    UnknownImageError,
    UnknownStreamError,
)
from acclimate.types import (
    ClassScore,
    ModelInfo,
    Neighbour,
    Prediction,
    Signals,
    StreamInfo,
    TrueLabel,
)

if TYPE_CHECKING:
    from acclimate.adapter import Adapter
    from acclimate.classifiers.folders import Folder, find_images, scan_folder
    from acclimate.classifiers.labels import Labels
    from acclimate.client import AsyncClient, Client
    from acclimate.imaging import decode_image, encode_image
    from acclimate.imaging.locations import locate
    from acclimate.imaging.preprocessing import Preprocessing
    from acclimate.imaging.samples import Decoding
    from acclimate.offline import retrain

__all__ = [
    "AcclimateError",
    "Adapter",
    "AsyncClient",
    "BadImagesError",
    "ClassScore",
    "Client",
    "Decoding",
    "FeedbackError",
    "Folder",
    "ImageError",
    "LabelError",
    "Labels",
    "ModelError",
    "ModelInfo",
    "ModelServerError",
    "Neighbour",
    "Prediction",
    "Preprocessing",
    "RequestError",
    "ScoresError",
    "SettingError",
    "Signals",
    "StateError",
    "StreamInfo",
    "TooManyStreamsError",
    "TrueLabel",
    "UnknownImageError",
    "UnknownStreamError",
    "decode_image",
    "encode_image",
    "find_images",
    "locate",
    "retrain",
    "scan_folder",
]
# Imported on first use, so that a client needs no torch, and an adapter no httpx.
_SLOW_TO_IMPORT = {
    "Adapter": "adapter",
    "Decoding": "imaging.samples",
    "Labels": "classifiers.labels",
    "Preprocessing": "imaging.preprocessing",
    "locate": "imaging.locations",
    "retrain": "offline",
    **dict.fromkeys(["AsyncClient", "Client"], "client"),
    **dict.fromkeys(["decode_image", "encode_image"], "imaging"),
    **dict.fromkeys(["Folder", "find_images", "scan_folder"], "classifiers.folders"),
}


def __getattr__(name: str) -> Any:
    if name not in _SLOW_TO_IMPORT:
        raise AttributeError(f"module 'acclimate' has no attribute {name!r}")
    return getattr(importlib.import_module(f"acclimate.{_SLOW_TO_IMPORT[name]}"), name)


def __dir__() -> list[str]:
    return __all__
