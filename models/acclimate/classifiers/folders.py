"""Finds the images in a folder, and their classes where subfolders name them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from acclimate.classifiers.labels import Labels
from acclimate.errors import ImageError, LabelError, SettingError, abridge
from acclimate.imaging.formats import check_is_image


@dataclass(frozen=True)
class Folder:
    root: Path
    paths: Sequence[Path]
    class_names: Sequence[str] | None
    """Each image's subfolder, or None for unlabelled images."""
    skipped: Mapping[Path, str]
    """What is in it and is no image, with why."""

    def class_indices(self, labels: Labels) -> list[int] | None:
        if self.class_names is None:
            return None
        try:
            return match_classes(self.class_names, labels)
        except LabelError as error:
            raise LabelError(
                f"In {self.root}, the folder {error}: name each class folder by label "
                f"(such as {labels.names[0]!r}), WordNet id or index, or pass --unlabelled."
            ) from None


def match_classes(names: Sequence[str], labels: Labels) -> list[int]:
    """Each name's index, or an error that lists those that have none."""
    indices, mismatches = {}, []
    for name in sorted(set(names)):
        try:
            indices[name] = labels.index(name)
        except LabelError as error:
            mismatches.append(str(error))
    if mismatches:
        raise LabelError(abridge(mismatches))
    return [indices[name] for name in names]


def scan_folder(root: Path, *, unlabelled: bool = False) -> Folder:
    paths, skipped = find_images(root)
    if not paths:
        example = "".join(f" ({path.name}: {why})" for path, why in list(skipped.items())[:1])
        raise SettingError(
            f"There are no images in {root}{example}: give a folder that holds some."
        )
    loose = [path for path in paths if path.parent == root]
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
    found, skipped = [], {}

    def note_error(error: OSError) -> None:
        skipped[Path(error.filename)] = f"cannot be listed ({error.strerror})"

    for parent, folders, files in os.walk(root, onerror=note_error, followlinks=True):
        here = Path(parent)
        above = [here, *here.parents][1 : len(here.relative_to(root).parts) + 1]
        if any(map(here.samefile, above)):
            skipped[here], folders[:] = "a link to a folder that it is in", []
            continue
        folders[:] = filter(_is_visible, folders)
        for path in (here / name for name in filter(_is_visible, files)):
            try:
                check_is_image(path)
                found.append(path)
            except ImageError as error:
                skipped[path] = str(error)
    return sorted(found), dict(sorted(skipped.items()))


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"
