"""Runs a classifier on made-up input, to learn what it gives and to fail before it is served."""

import contextlib

import torch
from torch import Tensor

from acclimate.classifiers.loaded import LoadedModel
from acclimate.classifiers.outputs import Outputs, refuse_multi_label
from acclimate.errors import ModelError, first_line
from acclimate.imaging.preprocessing import Preprocessing
from acclimate.imaging.synthetic import draw_calibration_crops

_PICTURES = 8
# Far outside any picture, so that logits that happen to lie between 0 and 1 leave that range.
_EXTREMES = (-100.0, 100.0)


def probe_classifier(
    name: str, loaded: LoadedModel, preprocessing: Preprocessing, kind: str
) -> tuple[Outputs, int, int]:
    """How its outputs are read, and its numbers of classes and of features."""
    shape = (2, len(preprocessing.mean), *preprocessing.size)
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    outputs, features = _run(name, loaded, noise)
    is_single, width = outputs.shape[1] == 1, features.shape[1]
    classes = 2 if is_single else outputs.shape[1]
    if loaded.is_multi_label and not is_single and kind == "auto":
        raise refuse_multi_label(name, "has the problem_type multi_label_classification")
    if kind == "auto" and (loaded.gives_logits or outputs.min() < 0):
        return Outputs(is_single=is_single), classes, width

    crops = draw_calibration_crops(preprocessing, _PICTURES)
    takes_bytes = getattr(loaded.network.model, "takes_bytes", False)
    pictures = crops if takes_bytes else preprocessing.normaliser()(crops)
    extremes = (noise + 1) * torch.tensor(_EXTREMES)[:, None, None, None]
    usual, _ = _run(name, loaded, pictures.float())
    # A model may check its input.
    with contextlib.suppress(ModelError):
        outputs, _ = _run(name, loaded, extremes)
    return Outputs.detect(name, usual, outputs, kind), classes, width


@torch.no_grad()
def _run(name: str, loaded: LoadedModel, images: Tensor) -> tuple[Tensor, Tensor]:
    try:
        outputs, features = loaded.network.eval()(images)
    except ModelError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no other base.
        raise ModelError(
            f"{name} fails on a batch of shape {tuple(images.shape)} ({first_line(error)}): "
            "give the preprocessing that it was trained with."
        ) from error
    return outputs.float(), features
