"""Hugging Face transformers image classifiers, with their own image processors."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from acclimate.classifiers.class_names import read_transformers_labels
from acclimate.classifiers.loaded import LoadedModel, is_multi_label
from acclimate.classifiers.networks import PlainClassifier
from acclimate.errors import ModelError, SettingError, first_line
from acclimate.imaging.preprocessing import Preprocessing, trim_sliver

_GEOMETRY = ("size", "crop_size", "crop_pct", "resample")


def load(name: str) -> LoadedModel:
    transformers.logging.disable_progress_bar()
    try:
        model, report = transformers.AutoModelForImageClassification.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:  # It passes on whatever the hub, the disk or torch raised.
        raise ModelError(
            f"Cannot load {name} as a transformers image classifier ({first_line(error)})."
        ) from error
    # transformers would fill the gaps with random numbers.
    if missing := sorted(report["missing_keys"]):
        raise ModelError(
            f"{name} has no weights for {missing[0]}: choose a trained classifier as the model."
        )
    return LoadedModel(
        "transformers",
        PlainClassifier(_Logits(model)),
        load_processor(name),
        weights=Path(name).name,
        labels=read_transformers_labels(model.config.id2label),
        gives_logits=True,
        is_multi_label=is_multi_label(model.config.to_dict()),
        write=partial(_write, name),
    )


def _write(name: str, trained: Any, folder: Path) -> Path:
    trained.model.save_pretrained(folder)
    transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False).save_pretrained(
        folder
    )
    return folder


def load_processor(name: str) -> Preprocessing:
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise ModelError(
            f"Cannot load the image processor of {name} ({first_line(error)}): "
            "save it beside the model, with its save_pretrained."
        ) from error
    return _Processed.wrap(name, processor)


class _Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.model(pixel_values=images).logits
        return logits


def _process(processor: Any, image: Image.Image) -> Tensor:
    pixels: Tensor = processor(image, return_tensors="pt")["pixel_values"][0]
    return pixels


@dataclass(frozen=True, kw_only=True)
class _Processed(Preprocessing):
    """Processors differ in many ways. Each is run whole, and its last, linear step is undone."""

    geometry: str
    """The processor's settings that the other fields do not hold, for the fingerprint."""

    def check_values(self) -> None:
        """The processor is the owner's own code, whatever scale it works on."""

    @classmethod
    def wrap(cls, name: str, processor: Any) -> Self:
        black = _process(processor, Image.new("RGB", (300, 200), "black"))
        white = _process(processor, Image.new("RGB", (200, 300), "white"))
        if black.shape != white.shape:
            raise ModelError(f"The image processor of {name} gives no fixed size: set one in it.")
        middle = slice(None), black.shape[1] // 2, black.shape[2] // 2
        low, high = black[middle].double(), white[middle].double()
        settings = json.loads(processor.to_json_string())
        made = cls(
            size=(black.shape[1], black.shape[2]),
            mean=tuple((-low / (high - low)).round(decimals=6).tolist()),
            std=tuple((1 / (high - low)).round(decimals=6).tolist()),
            crop_mode="processor",
            geometry=json.dumps([settings.get(each) for each in _GEOMETRY], sort_keys=True),
        )
        vars(made)["_processor"] = processor
        return made

    def describe(self) -> dict[str, Any]:
        """The processor's own settings stand in the place of timm's."""
        fields = {
            name: super(_Processed, self).describe()[name] for name in ("size", "mean", "std")
        }
        settings = zip(_GEOMETRY, json.loads(self.geometry), strict=True)
        return fields | {"processor": {name: each for name, each in settings if each is not None}}

    def crop(self, image: Image.Image) -> Tensor:
        mean, std = (torch.tensor(each)[:, None, None] for each in (self.mean, self.std))
        # Any other size squashes the whole picture in.
        image = trim_sliver(image) if "shortest_edge" in self.geometry else image
        pixels = _process(vars(self)["_processor"], image)
        return (255 * (pixels * std + mean)).round().clamp(0, 255).byte()

    def change(self, fields: Mapping[str, Any]) -> Self:
        if fields:
            raise SettingError(
                "This model is prepared by its own preprocessor_config.json: "
                "change that file, and give no preprocessing."
            )
        return self
