"""`acclimate download`: a public, labelled data set for those who have none at hand."""

import shlex
import tempfile
from pathlib import Path

import click
from torchvision.datasets import Imagenette

from acclimate import SettingError, scan_folder
from acclimate.errors import first_line


def download_imagenette(folder: Path) -> None:
    """The folder appears whole, or not at all."""
    if not (folder.exists() and any(folder.iterdir())):
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".download-", dir=folder.parent) as temporary:
                Imagenette(temporary, split="val", size="320px", download=True)
                next(Path(temporary).glob("*/val")).rename(folder)
        except (OSError, RuntimeError) as error:
            raise SettingError(f"Cannot download Imagenette ({first_line(error)}).") from error
    elif not all((folder / wordnet_id).is_dir() for wordnet_id in Imagenette._WNID_TO_CLASS):
        raise SettingError(
            f"{folder} holds other files and is never overwritten: choose a new one."
        )
    click.echo(
        f"{len(scan_folder(folder).paths)} images of Imagenette, Jeremy Howard's ten classes of "
        "ImageNet (Russakovsky et al., 2015), are ready for research use. Try:\n\n"
        f"  acclimate replay {shlex.quote(str(folder))} --limit 1000 --corrupt noise"
    )
