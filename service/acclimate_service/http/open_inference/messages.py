"""Reads an inference request, and writes its response."""

import json
import struct
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, Field, StrictInt, StrictStr, ValidationError

from acclimate import ImageError, Prediction, options
from acclimate_service.errors import BadRequestError, TooLargeError
from acclimate_service.http.json_bodies import Base64, check_json_size, decode_base64
from acclimate_service.http.schemas import Strict, describe_problems
from acclimate_service.settings import MAX_IMAGES

HEADER_LENGTH = "Inference-Header-Content-Length"
INPUT = "images"
INPUTS = {INPUT: "BYTES", "names": "BYTES", "logits": "FP32", "probabilities": "FP32"}


class Output(NamedTuple):
    datatype: str
    read: Callable[[Prediction], Any]


def _list_scores(prefix: str, pick: Callable[[Prediction], Any]) -> dict[str, Output]:
    return {
        f"{prefix}label": Output("BYTES", lambda each: pick(each).label),
        f"{prefix}class_index": Output("INT64", lambda each: pick(each).class_index),
        f"{prefix}confidence": Output("FP32", lambda each: pick(each).confidence),
    }


OUTPUTS = {
    **_list_scores("", lambda each: each),
    **_list_scores("source_", lambda each: each.source),
    **_list_scores("adapted_", lambda each: each.adapted),
    "id": Output("BYTES", lambda each: each.id),
    "unfamiliar": Output("FP32", lambda each: each.unfamiliar),
}


class _Parameters(Strict):
    stream: StrictStr | None = None
    sequence_id: StrictInt | StrictStr = 0
    learn: bool = True
    binary_data_output: bool = False
    # Triton's clients send these. A stream outlives a sequence, and requests are served in order.
    sequence_start: bool = False
    sequence_end: bool = False
    priority: int = 0
    timeout: int = 0


class _InputParameters(BaseModel):
    binary_data_size: int | None = Field(None, ge=0)


class _Input(BaseModel):
    name: str
    shape: list[int]
    datatype: str
    parameters: _InputParameters | None = None
    data: list[Base64 | tuple[Base64]] | list[float] | list[list[float]] = Field(
        [], union_mode="left_to_right"
    )


class _OutputParameters(Strict):
    binary_data: bool | None = None


class _WantedOutput(BaseModel):
    name: str
    parameters: _OutputParameters | None = None


class InferRequest(BaseModel):
    id: str | None = None
    parameters: _Parameters | None = None
    inputs: list[_Input]
    outputs: list[_WantedOutput] | None = None

    @classmethod
    def parse(
        cls, headers: Mapping[str, str], body: bytes | bytearray, scores: int
    ) -> tuple[Self, memoryview]:
        """The JSON, and the binary data that follows it."""
        if headers.get("content-encoding", "identity") != "identity":
            raise BadRequestError("Send the request without compression: images have their own.")
        length = headers.get(HEADER_LENGTH, str(len(body)))
        if not (length.isdecimal() and len(length) < 20 and int(length) <= len(body)):
            raise BadRequestError(f"{HEADER_LENGTH} must be the length of the body's JSON.")
        check_json_size(text := body[: int(length)] if int(length) < len(body) else body, scores)
        try:
            return cls.model_validate_json(text), memoryview(body)[len(text) :]
        except ValidationError as error:
            raise BadRequestError(describe_problems(error.errors())) from None

    @property
    def learn(self) -> bool:
        return (self.parameters or _Parameters()).learn

    @property
    def stream(self) -> str:
        given = self.parameters or _Parameters()
        # In the protocol, 0 and "" mean that there is no sequence.
        sequence = str(given.sequence_id) if given.sequence_id else None
        if given.stream is None:
            return options.check_stream_name(sequence or options.STREAM)
        if sequence not in (None, given.stream):
            raise BadRequestError("The parameters stream and sequence_id differ: give one of them.")
        return options.check_stream_name(given.stream)

    def choose_outputs(self) -> dict[str, bool]:
        """Each output's name, and whether it is wanted as binary data."""
        as_binary = bool(self.parameters and self.parameters.binary_data_output)
        chosen = {}
        for each in self.outputs or [_WantedOutput(name=name) for name in OUTPUTS]:
            if each.name not in OUTPUTS:
                known = ", ".join(OUTPUTS)
                raise BadRequestError(f"Unknown output {each.name[:50]!r}: use {known}.")
            own = each.parameters.binary_data if each.parameters else None
            chosen[each.name] = as_binary if own is None else own
        return chosen

    def read_inputs(
        self, binary: memoryview
    ) -> tuple[Sequence[bytes | ImageError], dict[str, Any]]:
        """The images, and by name what comes beside them."""
        kinds = {each.name: each.datatype for each in self.inputs}
        is_known = all(INPUTS.get(name) == datatype for name, datatype in kinds.items())
        if not (is_known and INPUT in kinds and len(kinds) == len(self.inputs)):
            raise BadRequestError(
                f"Send one input, named {INPUT}, of type BYTES: an encoded image in each element. "
                "Beside it can go names, as BYTES, and logits or probabilities, as FP32."
            )
        sizes = [
            (each.parameters and each.parameters.binary_data_size) or 0 for each in self.inputs
        ]
        if sum(sizes) != len(binary):
            raise BadRequestError(
                f"binary_data_size is {sum(sizes)}, but {len(binary)} bytes follow."
            )
        values = {
            tensor.name: _read_tensor(tensor, binary[end - size : end])
            for tensor, size, end in zip(self.inputs, sizes, accumulate(sizes), strict=True)
        }
        return values.pop(INPUT), values


def _read_tensor(tensor: _Input, binary: memoryview) -> Any:
    data: list[Any] = tensor.data
    tensor.data = []
    if tensor.datatype == "FP32":
        try:
            numbers = np.frombuffer(binary, "<f4") if binary else np.array(data, np.float32)
            return numbers.reshape(tensor.shape)
        except ValueError:
            raise BadRequestError(f"{tensor.name} does not hold numbers of its shape.") from None
    if not all(isinstance(each, bytes | tuple) for each in data):
        raise BadRequestError(f"{tensor.name} must hold strings.")
    texts = [each if isinstance(each, bytes) else each[0] for each in data]
    data.clear()
    if tensor.name != INPUT:
        return [each.decode(errors="replace") or None for each in _split_elements(binary) or texts]
    images = _split_elements(binary) if binary else decode_base64(texts)
    if not images or tensor.shape not in ([len(images)], [len(images), 1]):
        raise BadRequestError(
            f"The input has {len(images)} images and the shape {tensor.shape[:4]}: "
            "send at least one, in the shape [N] or [N, 1]."
        )
    return images


def _split_elements(binary: memoryview) -> list[bytes]:
    """Each is its length in four little-endian bytes, and then its content."""
    elements: list[bytes] = []
    while binary:
        end = 4 + int.from_bytes(binary[:4], "little")
        if end > len(binary):
            raise BadRequestError(f"Element {len(elements)} runs past the end of the binary data.")
        if len(elements) == MAX_IMAGES:
            raise TooLargeError(f"The input has more than the limit of {MAX_IMAGES} images.")
        elements.append(bytes(binary[4:end]))
        binary = binary[end:]
    return elements


def write_response(
    head: Mapping[str, Any], wanted: Mapping[str, bool], predictions: Sequence[Prediction]
) -> tuple[bytes, bytes]:
    """The JSON, and the binary data that follows it."""
    tensors, binary = [], b""
    for name, as_binary in wanted.items():
        datatype, read = OUTPUTS[name]
        values = list(map(read, predictions))
        tensor: dict[str, Any] = {"name": name, "datatype": datatype, "shape": [len(values)]}
        if as_binary:
            binary += (packed := _pack(datatype, values))
            tensor["parameters"] = {"binary_data_size": len(packed)}
        else:
            tensor["data"] = values
        tensors.append(tensor)
    return json.dumps({**head, "outputs": tensors}).encode(), binary


def _pack(datatype: str, values: Sequence[Any]) -> bytes:
    if datatype == "BYTES":
        return b"".join(len(each).to_bytes(4, "little") + each for each in map(str.encode, values))
    return struct.pack(f"<{len(values)}{'q' if datatype == 'INT64' else 'f'}", *values)
