"""The bytes of a stored stream's parts, as docs/state.md describes them."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

_DTYPES = {"float32": torch.float32, "float16": torch.float16}


def split_rows(
    rows: list[memoryview], layout: list[list[Any]], device: torch.device
) -> dict[str, Tensor]:
    if not rows:
        return {}
    joined = torch.from_numpy(np.stack([np.frombuffer(row, np.uint8) for row in rows]))
    pieces = joined.split([_DTYPES[dtype].itemsize * width for _, dtype, width in layout], dim=1)
    return {
        name: piece.flatten().clone().view(_DTYPES[dtype]).view(len(rows), width).to(device)
        for (name, dtype, width), piece in zip(layout, pieces, strict=True)
    }


def pack(notes: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> bytes:
    content = safetensors.torch.save({name: each.contiguous() for name, each in tensors.items()})
    return seal(json.dumps(notes).encode() + b"\n" + content)


def unpack(part: bytes, device: torch.device) -> tuple[dict[str, Any], dict[str, Tensor]]:
    notes, _, content = bytes(unseal(part)).partition(b"\n")
    tensors = safetensors.torch.load(content)
    return json.loads(notes), {name: each.to(device, copy=True) for name, each in tensors.items()}


def seal(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4) + content


def unseal(part: bytes) -> memoryview:
    content = memoryview(part)[4:]
    if zlib.crc32(content).to_bytes(4) != part[:4]:
        raise ValueError("a checksum does not match")
    return content
