"""The folder in which an interrupted run is picked up."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from acclimate.errors import SettingError, first_line


class Workspace:
    def __init__(self, folder: Path, fingerprint: str) -> None:
        """`fingerprint` tells one run from another, whose work must not be carried on."""
        self.folder = folder
        stamp = folder / "fingerprint"
        if folder.exists() and not (stamp.is_file() and stamp.read_text() == fingerprint):
            raise SettingError(
                f"{folder} is not from a run with these images, models and options: "
                "repeat that run's command to resume it, or delete the folder."
            )
        self._lock = FileLock(folder / "lock")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(blocking=False)
            stamp.write_text(fingerprint)
        except Timeout:
            raise SettingError(f"Another run is working in {folder}: wait for it.") from None
        except OSError as error:
            raise SettingError(f"Cannot write {folder} ({error.strerror}).") from error

    def __contains__(self, name: str) -> bool:
        return (self.folder / name).exists()

    def save(self, name: str, tensors: Mapping[str, Tensor], notes: dict[str, str]) -> None:
        draft = self.folder / "draft"
        try:
            save_file({key: value.contiguous() for key, value in tensors.items()}, draft, notes)
        except SafetensorError as error:
            raise SettingError(f"Cannot write {self.folder} ({first_line(error)}).") from error
        draft.replace(self.folder / name)

    def load(self, name: str) -> tuple[dict[str, Tensor], dict[str, str]]:
        with safe_open(self.folder / name, "pt") as file:
            return {key: file.get_tensor(key) for key in file.offset_keys()}, file.metadata()

    def close(self) -> None:
        self._lock.release()

    def remove(self) -> None:
        self.close()
        shutil.rmtree(self.folder)
