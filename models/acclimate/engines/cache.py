"""Keeps converted models, the verdicts on them, and a reference's features, between starts."""

import contextlib
import hashlib
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path

import torch

from acclimate.classifiers.loading import Model
from acclimate.engines.devices import describe_hardware

logger = logging.getLogger(__name__)

# Raise it when a change to the conversion or the check outdates what is cached.
_RECIPE = 6
_LIBRARIES = ("torch", "openvino", "nncf")
_CHECKSUM = "checksum"


@contextlib.contextmanager
def find_cached(
    model: Model, device: torch.device, name: str, write: Callable[[Path], None]
) -> Iterator[Path]:
    """A folder that `write` has filled, now or at an earlier start on the same libraries and
    hardware.
    """
    folder = _locate(model, device, name)
    if folder and folder.is_dir():
        if _is_intact(folder):
            yield folder
            return
        logger.warning("The cached %s is damaged, and is made again.", folder)
        shutil.rmtree(folder, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix="acclimate-", ignore_cleanup_errors=True) as temporary:
        write(written := Path(temporary))
        if folder:
            (written / _CHECKSUM).write_bytes(_digest(written))
            _keep(written, folder)
        yield written


class Flag:
    """A fact about a model that outlasts a restart, on the same libraries and hardware."""

    def __init__(self, model: Model, device: torch.device, name: str) -> None:
        self._path = _locate(model, device, name)

    def __bool__(self) -> bool:
        return bool(self._path and self._path.exists())

    def set(self, value: bool) -> None:
        with contextlib.suppress(OSError):
            if self._path and value:
                self._path.mkdir(parents=True)
            elif self._path:
                self._path.rmdir()


def _locate(model: Model, device: torch.device, name: str) -> Path | None:
    # A module's own code is not in its fingerprint, so nothing is kept for it.
    if model.origin == "module":
        return None
    # Beside the caches of torch and the Hugging Face hub.
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "acclimate")
    root = Path(os.environ.get("ACCLIMATE_CACHE") or default).expanduser()
    libraries = (
        _LIBRARIES if model.origin in ("remote", "external") else (*_LIBRARIES, model.origin)
    )
    versions = list(map(version, libraries))
    # The same weights can sit in another network, such as one with other pooling.
    setting = repr([_RECIPE, versions, describe_hardware(device), model.network])
    return root / model.fingerprint / f"{name}-{hashlib.sha256(setting.encode()).hexdigest()[:16]}"


def _is_intact(folder: Path) -> bool:
    try:
        return (folder / _CHECKSUM).read_bytes() == _digest(folder)
    except OSError:
        return False


def _digest(folder: Path) -> bytes:
    digest = hashlib.sha256()
    for path in sorted(set(folder.iterdir()) - {folder / _CHECKSUM}):
        with path.open("rb") as file:
            digest.update(os.fsencode(path.name) + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest().encode()


def _keep(written: Path, folder: Path) -> None:
    """A cache that is read-only or full, or that another process has just filled, is no fault."""
    with contextlib.suppress(OSError):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as beside:
            shutil.copytree(written, Path(beside, "copy")).rename(folder)
