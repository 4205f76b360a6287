"""What each kind of source model cannot do, and why."""

from pathlib import Path

from torch import nn

from acclimate.classifiers.loading import SourceModel
from acclimate.errors import SettingError


def check_trainable(source: SourceModel) -> None:
    if source.black_box:
        raise SettingError(
            f"A learner trains a copy of the model, and acclimate has only the outputs of "
            f"{Path(source.name).name}: "
            "use the learner none, or serve the PyTorch weights."
        )


def check_exportable(source: SourceModel) -> None:
    is_timms = source.origin == "timm" and source.preprocessing.is_timms
    if not is_timms or any(isinstance(each, nn.Sequential) for each in source.network.heads()):
        raise SettingError(
            f"Trained weights are written as a timm folder, and {source.name} is not a timm model "
            "with timm's head and preprocessing."
        )
