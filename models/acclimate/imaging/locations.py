"""Paths on this machine, and those that fsspec opens, such as s3://bucket/folder."""

import os
from pathlib import Path
from typing import cast

from acclimate.errors import SettingError, first_line
from acclimate.options import PathLike, hide_password


def locate(given: PathLike) -> Path:
    """A remote path works as a `Path` does, but only through its own methods."""
    if "://" not in (text := str(given) if hasattr(given, "fs") else os.fspath(given)):
        return Path(text).expanduser()
    from upath import UPath

    try:
        (path := UPath(text)).fs  # noqa: B018  # This loads the protocol's package.
    except (ImportError, OSError, ValueError) as error:
        raise SettingError(f"Cannot open {hide_password(text)} ({first_line(error)}).") from error
    return cast(Path, path)


def is_remote(path: object) -> bool:
    return hasattr(path, "fs") and not isinstance(path, Path)


def is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except Exception as error:  # Each protocol's library has errors of its own.
        raise refuse(path, error) from error


def refuse(path: Path, error: Exception) -> SettingError:
    return SettingError(hide_password(f"Cannot reach {path} ({first_line(error)})."))
