"""Finds the images in a folder, and their classes where subfolders name them."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from acclimate.classifiers.image_lists import is_image_list, read_image_list
from acclimate.classifiers.labels import Labels
from acclimate.errors import ImageError, LabelError, SettingError, abridge
from acclimate.imaging.formats import check_is_image
from acclimate.imaging.locations import is_file, is_remote, refuse


@dataclass(frozen=True)
class Folder:
    root: Path
    paths: Sequence[Path]
    class_names: Sequence[str] | None
    """Each image's subfolder, or None for unlabelled images."""
    skipped: Mapping[Path, str]
    """What is in it and is no image, with why."""
    logits: Sequence[list[float]] | None = None
    """An external model's, where a CSV gives them."""

    def class_indices(self, labels: Labels) -> list[int] | None:
        if self.class_names is None:
            return None
        try:
            return match_classes(self.class_names, labels)
        except LabelError as error:
            kind = "label" if is_image_list(self.root) else "folder"
            raise LabelError(
                f"In {self.root}, the {kind} {error}: name each class by label "
                f"(such as {labels.names[0]!r}), WordNet id or index, or pass --unlabelled."
            ) from None


def match_classes(names: Sequence[str], labels: Labels) -> list[int]:
    """Each name's index, or an error that lists those that have none."""
    indices, mismatches = {}, []
    for name in sorted(set(names)):
        try:
            # pandas writes the index 1 as 1.0 once a column has had a gap.
            plain = name if labels.find_name(name) else re.sub(r"^(\d+)\.0$", r"\1", name)
            indices[name] = labels.index(plain)
        except LabelError as error:
            mismatches.append(str(error))
    if mismatches:
        raise LabelError(abridge(mismatches))
    return [indices[name] for name in names]


def scan_images(root: Path, *, unlabelled: bool = False, scores_of: Labels | None = None) -> Folder:
    """From a folder or a CSV."""
    if is_folder(root):
        return scan_folder(root, unlabelled=unlabelled)
    if not is_file(root):
        raise SettingError(f"{root} does not exist: give a folder, a CSV or a video.")
    rows = read_image_list(root, "ignored" if unlabelled else "optional", scores_of)
    paths, names, logits = zip(*rows, strict=True)
    return Folder(root, paths, names if names[0] else None, {}, logits if logits[0] else None)


def is_folder(path: Path) -> bool:
    return not is_file(path) and path.is_dir()


def scan_folder(root: Path, *, unlabelled: bool = False) -> Folder:
    paths, skipped = find_images(root)
    if not paths:
        example = "".join(f" ({path.name}: {why})" for path, why in list(skipped.items())[:1])
        raise SettingError(
            f"There are no images in {root}{example}: give a folder that holds some."
        )
    loose = [path for path in paths if len(path.relative_to(root).parts) == 1]
    if unlabelled or len(loose) == len(paths):
        return Folder(root, paths, None, skipped)
    if loose:
        raise SettingError(
            f"{root} has both class folders and loose images such as {loose[0].name}: "
            "move those into a class folder, or pass --unlabelled."
        )
    return Folder(root, paths, [path.relative_to(root).parts[0] for path in paths], skipped)


def find_images(root: Path) -> tuple[list[Path], dict[Path, str]]:
    """Also returns all else that is not hidden, with why it was left out."""
    skipped: dict[Path, str] = {}
    found = list(walk_images(root, skipped.__setitem__))
    return sorted(found, key=lambda path: path.parts), {
        p: skipped[p] for p in sorted(skipped, key=str)
    }


def walk_images(root: Path, skip: Callable[[Path, str], object]) -> Iterator[Path]:
    """In no order. `skip` is told of all else that is not hidden, with why."""
    for path in _walk_remote(root) if is_remote(root) else _walk(root, skip, ()):
        try:
            check_is_image(path)
            yield path
        except ImageError as error:
            skip(path, str(error))


def _walk(
    folder: Path, skip: Callable[[Path, str], object], above: Sequence[Path]
) -> Iterator[Path]:
    try:
        if any(map(folder.samefile, above)):
            skip(folder, "a link to a folder that it is in")
            return
        with os.scandir(folder) as entries:
            for entry in filter(lambda each: _is_visible(each.name), entries):
                path = folder / entry.name
                yield from _walk(path, skip, [*above, folder]) if _is_folder(entry) else [path]
    except OSError as error:
        skip(folder, f"cannot be listed ({error.strerror})")


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:
        return False


def _walk_remote(root: Path) -> Iterator[Path]:
    remote: Any = root
    try:
        for parent, folders, files in remote.fs.walk(remote.path, on_error="raise"):
            folders[:] = filter(_is_visible, folders)
            here = root / parent.strip("/").removeprefix(remote.path.strip("/")).strip("/")
            yield from (here / name for name in files if name and _is_visible(name))
    except Exception as error:  # Each protocol's library has errors of its own.
        raise refuse(root, error) from error


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"
