"""Finds a reference set's files and their classes, with every check that needs no model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from acclimate.classifiers.folders import is_folder, match_classes, scan_folder
from acclimate.classifiers.image_lists import read_image_list
from acclimate.classifiers.labels import Labels
from acclimate.errors import ImageError, LabelError, SettingError, abridge
from acclimate.imaging.locations import is_file, is_remote, locate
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
        try:
            return match_classes(self.class_names, labels)
        except LabelError as error:
            raise LabelError(
                f"In the reference {self.root}, {error}: name each class by label "
                f"(such as {labels.names[0]!r}), WordNet id or index from 0."
            ) from None

    def read_logits(self, labels: Labels) -> list[list[float]] | None:
        """An external model's, if a CSV has them."""
        rows = () if is_folder(self.root) else read_image_list(self.root, scores_of=labels)
        return [row.logits for row in rows if row.logits] or None


def find_reference(given: PathLike) -> ReferenceFiles:
    root = locate(given)
    if given and is_folder(root):
        files = _scan(root)
    elif is_file(root):
        paths, names, _ = zip(*read_image_list(root), strict=True)
        files = ReferenceFiles(root, list(paths), list(names))
    else:
        raise SettingError(f"The reference {str(given)!r} does not exist: {_FORMS}.")
    # Of a remote one, that would take a request for each file.
    missing = [path for path in files.paths if not (is_remote(path) or is_file(path))]
    refuse_unreadable([f"{path}: no such file" for path in missing])
    return files


def refuse_unreadable(reasons: Sequence[str]) -> None:
    if reasons:
        raise ImageError(
            f"The reference has unreadable images ({abridge(reasons)}): repair or remove them."
        )


def _scan(root: Path) -> ReferenceFiles:
    folder = scan_folder(root, unlabelled=True)
    if loose := [path.name for path in folder.paths if len(path.relative_to(root).parts) == 1]:
        raise SettingError(
            f"The reference {root} has images with no class, such as {loose[0]}: {_FORMS}."
        )
    names = [path.relative_to(root).parts[0] for path in folder.paths]
    skipped = [f"{path}: {why}" for path, why in folder.skipped.items()]
    return ReferenceFiles(root, folder.paths, names, skipped)
