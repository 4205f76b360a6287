"""What each kind of source model cannot do, and why."""

from acclimate.classifiers.loading import SourceModel
from acclimate.errors import SettingError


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
