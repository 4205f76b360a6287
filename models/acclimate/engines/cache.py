"""Keeps converted models, and the verdicts on them, between starts."""

import contextlib
import os
import platform
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path

import torch

from acclimate.loading import Model

# Raise it when a change to the conversion or the check outdates what is cached.
_RECIPE = 4


@contextlib.contextmanager
def find_cached(model: Model, name: str, write: Callable[[Path], None]) -> Iterator[Path]:
    """A folder that `write` has filled, now or at an earlier start."""
    # Beside the caches of torch and the Hugging Face hub.
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "acclimate")
    root = Path(os.environ.get("ACCLIMATE_CACHE") or default).expanduser()
    machine = f"{platform.machine()}-{torch.backends.cpu.get_cpu_capability()}"
    # A module's own code is not in its fingerprint, so nothing is kept for it.
    library = None if model.origin == "module" else model.origin + version(model.origin)
    # The same weights can sit in another network, such as one with other pooling.
    layers = zlib.crc32(repr(model.network).encode())
    folder = root / model.fingerprint / f"{name}-{machine}-{library}-{layers}-{_RECIPE}"
    if library and folder.is_dir():
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="acclimate-", ignore_cleanup_errors=True) as temporary:
        write(Path(temporary))
        if library:
            _keep(Path(temporary), folder)
        yield Path(temporary)


def _keep(written: Path, folder: Path) -> None:
    """A cache that is read-only or full, or that another process has just filled, is no fault."""
    with contextlib.suppress(OSError):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as beside:
            shutil.copytree(written, Path(beside, "copy")).rename(folder)
