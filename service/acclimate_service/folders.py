"""Finds the images in a folder, and their classes where subfolders name them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from acclimate.errors import LabelError, SettingError
from acclimate.images import SUFFIXES
from acclimate.labels import Labels

_MISMATCHES_SHOWN = 5


@dataclass(frozen=True)
class Folder:
    root: Path
    paths: Sequence[Path]
    class_names: Sequence[str] | None
    """Each image's subfolder, or None for unlabelled images."""

    def class_indices(self, labels: Labels) -> list[int] | None:
        if self.class_names is None:
            return None
        indices, mismatches = {}, []
        for name in sorted(set(self.class_names)):
            try:
                indices[name] = labels.index(name)
            except LabelError as error:
                mismatches.append(str(error))
        if mismatches:
            hidden = len(mismatches) - _MISMATCHES_SHOWN
            shown = mismatches[:_MISMATCHES_SHOWN] + [f"and {hidden} more"] * (hidden > 0)
            raise LabelError(
                f"In {self.root}, the folder {'; '.join(shown)}: name each class folder by label "
                f"(such as {labels.names[0]!r}), WordNet id or index, or pass --unlabelled."
            )
        return [indices[name] for name in self.class_names]


def scan_folder(root: Path, *, unlabelled: bool = False) -> Folder:
    paths = find_images(root)
    if not paths:
        raise SettingError(f"There are no images in {root}: give a folder that holds some.")
    loose = [path for path in paths if path.parent == root]
    if unlabelled or len(loose) == len(paths):
        return Folder(root, paths, None)
    if loose:
        raise SettingError(
            f"{root} has both class folders and loose images such as {loose[0].name}: "
            "move those into a class folder, or pass --unlabelled."
        )
    return Folder(root, paths, [path.relative_to(root).parts[0] for path in paths])


def find_images(root: Path) -> list[Path]:
    found = []
    for parent, folders, files in os.walk(root, followlinks=True):
        folders[:] = filter(_is_visible, folders)
        found += [Path(parent, name) for name in filter(_is_visible, files)]
    return sorted(path for path in found if path.suffix.lower() in SUFFIXES)


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"
