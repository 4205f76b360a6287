"""What this machine can compute on."""

import contextlib
from collections.abc import Iterator

import torch

from acclimate.errors import SettingError


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = ["auto", "cpu", *(["cuda"] if gpus else []), *gpus]
    if name not in present:
        raise SettingError(f"This machine has no device {name!r}: use one of {', '.join(present)}.")
    if name == "cpu":
        return torch.device(name)
    # With its index, since each thread has a current device of its own.
    device = torch.empty(0, device=name).device
    # torch loads its linear algebra on first use, which fails if two threads get there together.
    torch.linalg.cholesky(torch.eye(2, device=device))
    return device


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


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """By default, cuDNN rounds the inputs of an fp32 convolution to ten bits."""
    allowed, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = allowed


def trains_in_bf16(device: torch.device, precision: str) -> bool:
    return precision == "bf16" or (precision != "fp32" and has_bf16(device))
