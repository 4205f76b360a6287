"""Finds a reference set's files and their classes, with every check that needs no model."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from acclimate.classifiers.folders import match_classes, scan_folder
from acclimate.classifiers.image_lists import read_image_list
from acclimate.classifiers.labels import Labels
from acclimate.errors import ImageError, LabelError, SettingError, abridge
from acclimate.options import PathLike

_FORMS = "give a folder with a subfolder for each class, or a CSV of image path and label"


@dataclass(frozen=True)
class ReferenceFiles:
    root: Path
    """The folder, or the CSV."""
    paths: Sequence[Path]
    class_names: Sequence[str]
    """Each image's label, as it is written."""
    skipped: Sequence[str] = ()
    """What is in the folder and is no image, with why."""

    def class_indices(self, labels: Labels) -> list[int]:
        # pandas writes the index 1 as 1.0 once a column has had a gap.
        plain = {
            name: name if labels.find_name(name) else re.sub(r"^(\d+)\.0$", r"\1", name)
            for name in set(self.class_names)
        }
        try:
            return match_classes([plain[name] for name in self.class_names], labels)
        except LabelError as error:
            raise LabelError(
                f"In the reference {self.root}, {error}: name each class by label "
                f"(such as {labels.names[0]!r}), WordNet id or index from 0."
            ) from None


def find_reference(given: PathLike) -> ReferenceFiles:
    root = Path(given).expanduser()
    if not os.path.exists(given and root):  # noqa: PTH110
        raise SettingError(f"The reference {os.fspath(given)!r} does not exist: {_FORMS}.")
    files = _scan(root) if root.is_dir() else ReferenceFiles(root, *read_image_list(root))
    missing = [path for path in files.paths if not os.path.isfile(path)]  # noqa: PTH113
    refuse_unreadable([f"{path}: no such file" for path in missing])
    return files


def refuse_unreadable(reasons: Sequence[str]) -> None:
    if reasons:
        raise ImageError(
            f"The reference has unreadable images ({abridge(reasons)}): repair or remove them."
        )


def _scan(root: Path) -> ReferenceFiles:
    folder = scan_folder(root, unlabelled=True)
    if loose := [path.name for path in folder.paths if path.parent == root]:
        raise SettingError(
            f"The reference {root} has images with no class, such as {loose[0]}: {_FORMS}."
        )
    names = [path.relative_to(root).parts[0] for path in folder.paths]
    skipped = [f"{path}: {why}" for path, why in folder.skipped.items()]
    return ReferenceFiles(root, folder.paths, names, skipped)
