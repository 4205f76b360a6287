"""A model that stays on a server of the Open Inference Protocol, such as Triton or KServe."""

import base64
import contextlib
import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import httpx
import numpy as np
import numpy.typing as npt
import torch
from pydantic_core import to_json
from torch import Tensor

from acclimate.classifiers.black_box import BlackBox, read_scores
from acclimate.classifiers.loaded import FIELDS, LoadedModel
from acclimate.errors import ModelError, ModelServerError, first_line
from acclimate.imaging import encode_image

_HEADER_LENGTH = "Inference-Header-Content-Length"
_ADDRESS = re.compile(r"(.*/v2)/models/([^/]+)(?:/versions/([^/]+))?(?:/infer)?/?")
_TYPES = {"FP32": "<f4", "FP16": "<f2", "FP64": "<f8", "UINT8": "u1"}
# For a server that does not declare it, as KServe's and MLServer's custom models need not.
_USUAL_INPUT = {"name": "input-0", "datatype": "FP32", "shape": [-1] * 4}
# As JSON, a picture of 224 px takes 3 MB.
_USUAL_BATCH = 8


class RemoteModel(BlackBox):
    def __init__(self, address: str, timeout: float) -> None:
        server = _Server(address, timeout)
        metadata, extensions = server.get(server.model), server.get("").get("extensions") or ()
        inputs = metadata.get("inputs") or [_USUAL_INPUT]
        self._input, shape = inputs[0], list(inputs[0]["shape"])
        self.takes_files = self._input["datatype"] == "BYTES"
        """Then the server decodes and preprocesses each image itself."""
        is_pixels = self._input["datatype"] in _TYPES and len(shape) in (3, 4)
        if len(inputs) > 1 or not (is_pixels or self.takes_files):
            raise ModelError(f"{server} must take one batch of images, but it takes {inputs}.")
        self._has_batch = self.takes_files or len(shape) == 4
        shape = [*shape[:1], 3, -1, -1] if self.takes_files else [1, *shape][-4:]
        takes_bytes = self._input["datatype"] in ("BYTES", "UINT8")
        # A stream's bank must not mix the outputs of two versions.
        numbered = [str(each) for each in metadata.get("versions") or () if str(each).isdecimal()]
        server.version = server.version or max(numbered, key=int, default=None)
        digest = hashlib.sha256(repr([server.name, server.version]).encode()).digest()
        super().__init__(digest, shape, takes_bytes=takes_bytes)
        self.server, self._is_binary = server, "binary_tensor_data" in extensions
        self.runtime = f"Open Inference Protocol, {'binary' if self._is_binary else 'JSON'}"
        self.largest_batch = _USUAL_BATCH
        if "model_configuration" in extensions:
            with contextlib.suppress(ModelServerError):
                config = server.get(f"{server.model}/config")
                self.largest_batch = config.get("max_batch_size") or _USUAL_BATCH

    def run(self, images: Tensor) -> npt.NDArray[Any]:
        if self.takes_files:
            return self._send_files(list(map(encode_image, images.permute(0, 2, 3, 1).numpy())))
        pixels = images.numpy().astype(_TYPES[self._input["datatype"]])
        data = pixels.tobytes() if self._is_binary else pixels.ravel().tolist()
        return self._infer(pixels.shape if self._has_batch else pixels.shape[1:], data, len(pixels))

    def score_files(self, files: Sequence[bytes]) -> Tensor:
        size, outputs = self.fixed_batch or self.largest_batch or 1, []
        for start in range(0, len(files), size):
            part = list(files[start : start + size])
            padded = (part * size)[: self.fixed_batch or len(part)]
            outputs.append(read_scores(self._send_files(padded), len(padded))[: len(part)])
        return torch.cat(outputs)

    def _send_files(self, files: Sequence[bytes]) -> npt.NDArray[Any]:
        shape = [len(files), 1][: len(self._input["shape"])]
        if self._is_binary:
            packed = b"".join(len(each).to_bytes(4, "little") + each for each in files)
            return self._infer(shape, packed, len(files))
        return self._infer(shape, [base64.b64encode(each).decode() for each in files], len(files))

    def _infer(self, shape: Sequence[int], data: bytes | list[Any], count: int) -> npt.NDArray[Any]:
        tensor = {name: self._input[name] for name in ("name", "datatype")} | {"shape": shape}
        if isinstance(data, bytes):
            head = to_json({"inputs": [tensor | {"parameters": {"binary_data_size": len(data)}}]})
            body, headers = head + data, {_HEADER_LENGTH: str(len(head))}
        else:
            body = to_json({"inputs": [tensor | {"data": data}]})
            headers = {"Content-Type": "application/json"}
        reply = self.server.post(f"{self.server.model}/infer", body, headers)
        try:
            output = _choose_output(reply["outputs"])
            scores = np.array(output["data"], np.float32).reshape(output["shape"])
        except (LookupError, TypeError, ValueError) as error:
            raise self.server.fail(f"gave no scores ({first_line(error)})") from error
        if count > 1 and scores.shape[:1] != (count,):
            raise self.server.fail(f"gave the shape {list(scores.shape)} for {count} images")
        return scores

    def check_scores(self, scores: Tensor, width: int) -> None:
        if scores.shape[1] != width:
            raise self.server.fail(f"gave {scores.shape[1]} scores for an image, and not {width}")
        if not scores.isfinite().all():
            raise self.server.fail("gave scores that are not finite")


class _Server:
    def __init__(self, address: str, timeout: float) -> None:
        if not (found := _ADDRESS.fullmatch(address)):
            raise ModelError("Write a model server's address as http://HOST:PORT/v2/models/NAME.")
        root, self.name, self.version = found.groups()
        token = os.environ.get("ACCLIMATE_MODEL_TOKEN", "").strip()
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._root, self._timeout = root, timeout
        # Idle connections are dropped before a server would, so that none closes under a request.
        limits = httpx.Limits(keepalive_expiry=2)
        self._http = httpx.Client(headers=headers, timeout=timeout, limits=limits)

    def __del__(self) -> None:
        if http := getattr(self, "_http", None):
            http.close()

    def __str__(self) -> str:
        """Without the host, which the callers of our own server need not learn."""
        return f"The server of the model {self.name}"

    @property
    def model(self) -> str:
        return f"/models/{self.name}" + (f"/versions/{self.version}" if self.version else "")

    def get(self, path: str) -> dict[str, Any]:
        return self._ask("GET", path)

    def post(self, path: str, body: bytes, headers: Mapping[str, str]) -> dict[str, Any]:
        return self._ask("POST", path, content=body, headers=headers)

    def fail(self, cause: str) -> ModelServerError:
        return ModelServerError(f"{self} {cause}.")

    def _ask(self, method: str, path: str, **content: Any) -> dict[str, Any]:
        try:
            reply = self._http.request(method, self._root + path, **content)
        except httpx.TimeoutException:
            raise self.fail(f"did not answer within {self._timeout:g} s") from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise self.fail(f"cannot be reached ({first_line(error)})") from None
        if not reply.is_success:
            raise self.fail(f"answered {reply.status_code} ({' '.join(reply.text[:300].split())})")
        try:
            return dict(json.loads(reply.content))
        except TypeError, ValueError:
            raise self.fail("answered with something other than the protocol's JSON") from None


def load(address: str, timeout: float) -> LoadedModel:
    try:
        model = RemoteModel(address, timeout)
    except (LookupError, TypeError) as error:
        raise ModelError(f"The model server's metadata cannot be read ({error!r}).") from error
    server = model.server
    loaded = model.describe("remote", f"version {server.version}" if server.version else "its own")
    return replace(loaded, stated=FIELDS) if model.takes_files else loaded


def _choose_output(outputs: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
    scores = {each["name"]: each for each in outputs if each["datatype"].startswith("FP")}
    if "logits" not in scores and len(scores) != 1:
        names = ", ".join(each["name"] for each in outputs)
        raise ValueError(f"it needs one output of floats, or one named logits, and has {names}")
    return scores.get("logits") or next(iter(scores.values()))
