"""ONNX files, run by ONNX Runtime. Only their outputs are used."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from timm.data import resolve_data_config
from torch import Tensor, nn

from acclimate.classifiers.class_names import read_timm_labels, read_transformers_labels
from acclimate.classifiers.labels import Labels
from acclimate.classifiers.loaded import (
    FIELDS,
    LoadedModel,
    is_multi_label,
    list_stated,
    read_config,
)
from acclimate.classifiers.networks import PlainClassifier
from acclimate.errors import ModelError, first_line
from acclimate.imaging.preprocessing import Preprocessing

# ONNX Runtime reports its use to Microsoft, unless this is set before it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime as onnxruntime

_INPUT_TYPES = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(double)": np.float64,
    "tensor(uint8)": np.uint8,
}


class OnnxGraph(nn.Module):
    """Takes [batch, channels, height, width], whatever layout and batch size the file has."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self.digest = nn.Buffer(torch.tensor(list(_digest_files(path)), dtype=torch.uint8))
        self.open(torch.device("cpu"), threads=1)
        inputs = self._session.get_inputs()
        if len(inputs) != 1 or len(inputs[0].shape) != 4 or inputs[0].type not in _INPUT_TYPES:
            found = ", ".join(f"{each.name} {each.type} {each.shape}" for each in inputs)
            raise ModelError(f"{path} must take one batch of images, but it takes {found}.")
        self._input, self._dtype = inputs[0].name, _INPUT_TYPES[inputs[0].type]
        self.takes_bytes = self._dtype is np.uint8
        """Such a graph normalises the pixels itself."""
        self._output = _choose_output(path, self._session.get_outputs())
        self.fixed_batch, *shape = (_read_side(side) for side in inputs[0].shape)
        self._is_channels_last = shape[2] in (1, 3) and shape[0] not in (1, 3)
        self.channels, *self.size = [shape[2], *shape[:2]] if self._is_channels_last else shape

    def open(self, device: torch.device, threads: int) -> str:
        """Starts a new session, and returns the provider that runs it."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # Its idle threads would spin on the extractor's cores.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        providers: list[object] = ["CPUExecutionProvider"]
        has_cuda = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
        if device.type == "cuda" and has_cuda:
            providers.insert(0, ("CUDAExecutionProvider", {"device_id": device.index or 0}))
        self._session = onnxruntime.InferenceSession(self._path, options, providers)
        return str(self._session.get_providers()[0])

    def forward(self, images: Tensor) -> Tensor:
        images = images.permute(0, 2, 3, 1) if self._is_channels_last else images
        images = images.byte() if self.takes_bytes else images
        outputs = []
        for part in images.split(size := self.fixed_batch or len(images)):
            padded = part[torch.arange(size) % len(part)].numpy().astype(self._dtype)
            outputs += self._session.run([self._output], {self._input: padded})
        return torch.from_numpy(np.concatenate(outputs)).flatten(1)[: len(images)].float()


def load(path: Path) -> LoadedModel:
    try:
        graph = OnnxGraph(path)
    except ModelError:
        raise
    except OSError as error:
        raise ModelError(f"Cannot read {error.filename}: {error.strerror}.") from error
    except Exception as error:  # ONNX Runtime's errors share no other base.
        raise ModelError(f"Cannot load {path} as an ONNX model ({first_line(error)}).") from error
    config = read_config(str(path.absolute().parent))
    try:
        preprocessing, stated = _read_preprocessing(graph, path, config)
        labels = _read_labels(config)
    except (AssertionError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise ModelError(
            f"Cannot use the config.json beside {path} ({first_line(error)}): mend or move it."
        ) from error
    stated += ["size"] if all(graph.size) else []
    stated += ["mean", "std"] if graph.takes_bytes else []
    return LoadedModel(
        "onnx",
        PlainClassifier(graph),
        preprocessing,
        weights=path.name,
        labels=labels,
        stated=stated,
        is_multi_label=is_multi_label(config),
    )


def _read_preprocessing(
    graph: OnnxGraph, path: Path, config: dict[str, Any]
) -> tuple[Preprocessing, list[str]]:
    """With the fields that a file beside the graph gives."""
    if path.with_name("preprocessor_config.json").is_file():
        from acclimate.classifiers.transformers_models import load_processor

        return load_processor(str(path.parent)), list(FIELDS)
    if timm_config := config.get("pretrained_cfg"):
        resolved = resolve_data_config(pretrained_cfg=timm_config)
        return Preprocessing.from_timm(resolved), list_stated(timm_config)
    return _assume_preprocessing(graph), []


def _assume_preprocessing(graph: OnnxGraph) -> Preprocessing:
    assumed, channels = Preprocessing(), graph.channels or 3
    mean, std = assumed.mean[:channels], assumed.std[:channels]
    height, width = (side or 224 for side in graph.size)
    return replace(assumed, size=(height, width), mean=mean, std=std)


def _read_labels(config: dict[str, Any]) -> Labels | None:
    if "id2label" in config:
        return read_transformers_labels(config["id2label"])
    if "pretrained_cfg" in config:
        timm_config = config["pretrained_cfg"] | config
        return read_timm_labels(timm_config, timm_config["num_classes"])
    return None


def _read_side(side: object) -> int | None:
    return side if isinstance(side, int) and side > 0 else None


def _choose_output(path: Path, outputs: Sequence[Any]) -> str:
    scores = [each.name for each in outputs if "float" in each.type or "double" in each.type]
    if "logits" in scores:
        return "logits"
    if len(scores) != 1:
        raise ModelError(
            f"{path} must have one output of class scores, or one named logits, "
            f"but it has {', '.join(each.name for each in outputs)}."
        )
    return str(scores[0])


def _digest_files(path: Path) -> bytes:
    """Of the graph, and of the files that hold its large weights."""
    weights = onnx.load(path, load_external_data=False).graph.initializer
    entries = (entry for tensor in weights for entry in tensor.external_data)
    beside = sorted({entry.value for entry in entries if entry.key == "location"})
    digests = b""
    for name in (path.name, *beside):
        with (path.parent / name).open("rb") as file:
            digests += hashlib.file_digest(file, "sha256").digest()
    return digests
