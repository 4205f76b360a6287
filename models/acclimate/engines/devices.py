"""What this machine can compute on."""

import contextlib
import logging
import os
import re
import threading
from collections.abc import Iterator
from typing import Any, cast

import joblib
import torch

from acclimate.errors import SettingError

logger = logging.getLogger(__name__)


def limit_threads() -> None:
    """torch counts the host's cores, whatever a container's quota is. All our pools follow it."""
    allowed = joblib.cpu_count()
    if not os.environ.get("OMP_NUM_THREADS") and allowed < torch.get_num_threads():
        torch.set_num_threads(allowed)


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
        if name == "cuda" and (problem := _find_missing_kernels(name)):
            logger.warning("%s Until then, the CPU is used.", problem)
            name = "cpu"
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = ["auto", "cpu", *(["cuda"] if gpus else []), *gpus]
    if name not in present:
        raise SettingError(f"This machine has no device {name!r}: use one of {', '.join(present)}.")
    if name == "cpu":
        return torch.device(name)
    if problem := _find_missing_kernels(name):
        raise SettingError(f"{problem} Or give --device cpu.")
    # With its index, since each thread has a current device of its own.
    device = torch.empty(0, device=name).device
    # torch loads its linear algebra on first use, which fails if two threads get there together.
    torch.linalg.cholesky(torch.eye(2, device=device))
    return device


def _find_missing_kernels(name: str) -> str | None:
    built = re.findall(r"(?:sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    major, minor = torch.cuda.get_device_capability(name)
    if 10 * major + minor >= (oldest := min(map(int, built), default=0)):
        return None
    return (
        f"This build of PyTorch needs a GPU of sm_{oldest} or later, and "
        f"{torch.cuda.get_device_name(name)} is sm_{major}{minor}: install a build of torch and "
        "torchvision for CUDA 12.6, as pytorch.org describes."
    )


def describe_hardware(device: torch.device) -> str:
    """All of it that can change an engine's arithmetic."""
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)} {torch.backends.cudnn.version()}"
    features = torch.cpu.get_capabilities()
    return " ".join(
        [features["cpu_name"], *sorted(n for n, has in features.items() if has is True)]
    )


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        with torch.cuda.device(device):
            return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return torch.cpu._is_avx512_bf16_supported()


@contextlib.contextmanager
def plain_modes(device: torch.device) -> Iterator[None]:
    """A bank outlives a call, so the caller's torch modes must not reach its tensors."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


class _FullFp32:
    """torch's switches are the whole process's, so the last thread to leave puts them back."""

    def __init__(self, *operations: Any) -> None:
        self._operations, self._lock, self._users = operations, threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                settings = [(each, each.fp32_precision) for each in self._operations]
                self._changed = [pair for pair in settings if pair[1] not in ("none", "ieee")]
                for operation, _ in self._changed:
                    operation.fp32_precision = "ieee"

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            for operation, setting in () if self._users else self._changed:
                operation.fp32_precision = setting


_cudnn, _mkldnn = cast(Any, torch.backends.cudnn), cast(Any, torch.backends.mkldnn)
_ON_CUDA = _FullFp32(_cudnn.conv, _cudnn.rnn, torch.backends.cuda.matmul)
_ON_CPU = _FullFp32(_mkldnn.conv, _mkldnn.rnn, _mkldnn.matmul)


def full_fp32(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """cuDNN rounds to TF32 by default, and a caller may have allowed more such shortcuts."""
    return _ON_CUDA if device.type == "cuda" else _ON_CPU


@contextlib.contextmanager
def compute_in(device: torch.device, *, bf16: bool) -> Iterator[None]:
    """For a forward pass: in bf16, or else in full fp32."""
    # Inside a caller's autocast, cached casts would outlive a step that changes the weights.
    casting = torch.autocast(device.type, torch.bfloat16, bf16, cache_enabled=False)
    with casting, contextlib.nullcontext() if bf16 else full_fp32(device):
        yield


def trains_in_bf16(device: torch.device, precision: str) -> bool:
    return precision == "bf16" or (precision != "fp32" and has_bf16(device))
