"""ONNX files, run by ONNX Runtime. Only their outputs are used."""

import ast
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
from torch import Tensor

from acclimate.classifiers.black_box import BlackBox
from acclimate.classifiers.class_names import read_timm_labels, read_transformers_labels
from acclimate.classifiers.labels import Labels
from acclimate.classifiers.loaded import (
    FIELDS,
    LoadedModel,
    is_multi_label,
    list_stated,
    read_config,
)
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


class OnnxGraph(BlackBox):
    def __init__(self, path: Path) -> None:
        digest, session = _digest_files(path), _start_session(path, torch.device("cpu"), 1)
        inputs = session.get_inputs()
        if len(inputs) != 1 or len(inputs[0].shape) != 4 or inputs[0].type not in _INPUT_TYPES:
            found = ", ".join(f"{each.name} {each.type} {each.shape}" for each in inputs)
            raise ModelError(f"{path} must take one batch of images, but it takes {found}.")
        super().__init__(digest, inputs[0].shape, takes_bytes=inputs[0].type == "tensor(uint8)")
        self._path, self._session = path, session
        self._input, self._dtype = inputs[0].name, _INPUT_TYPES[inputs[0].type]
        self._output = _choose_output(path, session.get_outputs())
        self.metadata: dict[str, str] = session.get_modelmeta().custom_metadata_map

    def open(self, device: torch.device, threads: int) -> int | None:
        self._session = _start_session(self._path, device, threads)
        provider = self._session.get_providers()[0].removesuffix("ExecutionProvider")
        self.runtime = f"ONNX Runtime, {provider}"
        # Image by image if it can, since dynamic quantisation makes a result depend on its batch.
        return (self.fixed_batch or 1) if provider == "CPU" else None

    def run(self, images: Tensor) -> Any:
        return self._session.run([self._output], {self._input: images.numpy().astype(self._dtype)})[
            0
        ]


def _start_session(path: Path, device: torch.device, threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Its idle threads would spin on the extractor's cores.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    providers: list[object] = ["CPUExecutionProvider"]
    if device.type == "cuda" and "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": device.index or 0}))
    return onnxruntime.InferenceSession(path, options, providers)


def load(path: Path) -> LoadedModel:
    try:
        graph = OnnxGraph(path)
    except ModelError:
        raise
    except OSError as error:
        raise ModelError(f"Cannot read {error.filename}: {error.strerror}.") from error
    except Exception as error:  # ONNX Runtime's errors share no other base.
        raise ModelError(f"Cannot load {path} as an ONNX model ({first_line(error)}).") from error
    loaded = graph.describe("onnx", path.name)
    if graph.metadata.get("author") == "Ultralytics":
        return _describe_ultralytics(loaded, graph.metadata, path)
    config = read_config(str(path.absolute().parent))
    try:
        preprocessing, stated = _read_preprocessing(path, config) or (loaded.preprocessing, [])
        labels = _read_labels(config)
    except (AssertionError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise ModelError(
            f"Cannot use the config.json beside {path} ({first_line(error)}): mend or move it."
        ) from error
    return replace(
        loaded,
        preprocessing=preprocessing,
        labels=labels,
        stated=[*stated, *loaded.stated],
        is_multi_label=is_multi_label(config),
    )


def _describe_ultralytics(loaded: LoadedModel, metadata: dict[str, str], path: Path) -> LoadedModel:
    if (task := metadata.get("task")) != "classify":
        raise ModelError(f"{path} is an Ultralytics model for the task {task}: give a classifier.")
    try:
        names, size = (ast.literal_eval(metadata[key]) for key in ("names", "imgsz"))
        labels = Labels([str(names[index]) for index in range(len(names))])
    except (LookupError, SyntaxError, TypeError, ValueError) as error:
        raise ModelError(f"The metadata in {path} cannot be read ({error!r}).") from error
    own = loaded.preprocessing.change({"size": size, "mean": 0, "std": 1, "crop_pct": 1})
    return replace(loaded, preprocessing=own, labels=labels, stated=FIELDS)


def _read_preprocessing(
    path: Path, config: dict[str, Any]
) -> tuple[Preprocessing, list[str]] | None:
    """From a file beside the graph, with the fields that it gives."""
    if path.with_name("preprocessor_config.json").is_file():
        from acclimate.classifiers.transformers_models import load_processor

        return load_processor(str(path.parent)), list(FIELDS)
    if timm_config := config.get("pretrained_cfg"):
        resolved = resolve_data_config(pretrained_cfg=timm_config)
        return Preprocessing.from_timm(resolved), list_stated(timm_config)
    return None


def _read_labels(config: dict[str, Any]) -> Labels | None:
    if "id2label" in config:
        return read_transformers_labels(config["id2label"])
    if "pretrained_cfg" in config:
        timm_config = config["pretrained_cfg"] | config
        return read_timm_labels(timm_config, timm_config["num_classes"])
    return None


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
