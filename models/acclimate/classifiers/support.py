"""What each kind of source model cannot do, and why."""

from acclimate import options
from acclimate.classifiers import SourceModel
from acclimate.errors import SettingError


def check_method(source: SourceModel, method: str) -> None:
    options.check_choice("method", method, options.METHODS)
    if source.origin == "onnx" and method in options.METHODS_ON_SOURCE_FEATURES:
        raise SettingError(
            f"{method} needs the model's own features, and an ONNX file gives only its outputs: "
            f"use {options.METHOD}."
        )


def check_trainable(source: SourceModel) -> None:
    if source.origin == "onnx":
        raise SettingError(
            "A learner trains a copy of the model, and an ONNX file cannot be trained: "
            "use the learner none, or serve the PyTorch weights."
        )


def check_exportable(source: SourceModel) -> None:
    if source.origin != "timm":
        raise SettingError(
            f"Trained weights are written as a timm folder, and {source.name} is not a timm model."
        )
