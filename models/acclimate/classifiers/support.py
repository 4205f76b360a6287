"""What each kind of source model cannot do, and why."""

from pathlib import Path

from torch import nn

from acclimate.classifiers.loading import SourceModel
from acclimate.errors import SettingError


def check_trainable(source: SourceModel) -> None:
    if source.black_box:
        raise SettingError(
            "Training needs a copy of the model, and acclimate has only the outputs of "
            f"{Path(source.name).name}: "
            "give the PyTorch weights, or use the learner none."
        )


def is_timms(source: SourceModel) -> bool:
    """Whether a timm folder can hold it."""
    return (
        source.origin == "timm"
        and source.preprocessing.is_timms
        and not any(isinstance(each, nn.Sequential) for each in source.network.heads())
    )


def check_exportable(source: SourceModel) -> None:
    if not is_timms(source):
        raise SettingError(
            f"Trained weights are written as a timm folder, and {source.name} is not a timm model "
            "with timm's head and preprocessing."
        )
