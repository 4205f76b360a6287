"""Writes trained weights as a timm folder."""

import copy
import tempfile
from pathlib import Path

import torch
from timm.models import save_for_hf

from acclimate.classifiers.loading import SourceModel
from acclimate.classifiers.networks import Classifier
from acclimate.classifiers.support import check_exportable
from acclimate.classifiers.timm_models import read_labels
from acclimate.errors import SettingError


def check_new_folder(folder: Path) -> None:
    if folder.exists() or folder.is_symlink():
        raise SettingError(f"{folder} exists and is never overwritten: choose a new folder.")


def export_model(source: SourceModel, trained: Classifier, folder: Path) -> None:
    """The folder appears whole, or not at all."""
    check_exportable(source)
    check_new_folder(folder)
    model = copy.deepcopy(trained.model).cpu()
    for tensor in model.parameters():
        tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)
    # timm's own names come with WordNet ids and synonyms, which a plain list would lose.
    names = {} if source.labels == read_labels(model) else {"label_names": source.labels.names}
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=folder.parent) as temporary:
            draft = Path(temporary, "model")
            preprocessing = source.preprocessing.to_timm()
            save_for_hf(model, str(draft), names, None, True, data_config=preprocessing)
            draft.rename(folder)
    except OSError as error:
        raise SettingError(f"Cannot write {folder} ({error.strerror}).") from error
