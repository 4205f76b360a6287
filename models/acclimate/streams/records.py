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


def list_layout(columns: Mapping[str, Tensor]) -> list[list[Any]]:
    wide = [(name, each) for name, each in columns.items() if each.ndim == 2]
    return [[name, str(each.dtype).removeprefix("torch."), each.shape[1]] for name, each in wide]


def join_rows(columns: Mapping[str, Tensor], rows: list[int]) -> dict[str, bytes]:
    if not rows:
        return {}
    wide = [each[rows].view(torch.uint8) for each in columns.values() if each.ndim == 2]
    joined = torch.cat(wide, dim=1).cpu().numpy()
    return {f"row/{row}": seal(joined[at].tobytes()) for at, row in enumerate(rows)}


def split_rows(
    rows: list[bytes], layout: list[list[Any]], device: torch.device
) -> dict[str, Tensor]:
    if not rows:
        return {}
    joined = torch.from_numpy(np.stack([np.frombuffer(unseal(row), np.uint8) for row in rows]))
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
