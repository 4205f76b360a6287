"""Writes trained weights as a timm folder, in the form that the model came in, and as ONNX."""

import contextlib
import copy
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from timm.models import save_for_hf

from acclimate.classifiers.loading import SourceModel
from acclimate.classifiers.networks import Classifier
from acclimate.classifiers.support import check_exportable, is_timms
from acclimate.classifiers.timm_models import read_labels
from acclimate.errors import SettingError, first_line


def check_new_folder(folder: Path) -> None:
    if folder.exists() or folder.is_symlink():
        raise SettingError(f"{folder} exists and is never overwritten: choose a new folder.")


def export_model(source: SourceModel, trained: Classifier, folder: Path) -> None:
    """As a timm folder."""
    check_exportable(source)
    with _write_whole(folder) as draft:
        _write_timm(source, _copy_plainly(trained), draft)


def export_every_form(
    source: SourceModel, trained: Classifier, folder: Path, *, onnx: bool
) -> dict[str, Path]:
    """Returns where each form is. A module that has no file is written as a state dict."""
    network, written = _copy_plainly(trained), {}
    with _write_whole(folder) as draft:
        if is_timms(source):
            written["a timm folder"] = _write_timm(source, network, draft)
        if source.write or not written:
            written["the form that your model came in"] = (source.write or _write_state_dict)(
                network.model, draft
            )
        if onnx:
            written["ONNX"] = _write_onnx(source, network, draft)
    return {form: folder / path.relative_to(draft) for form, path in written.items()}


def _write_state_dict(trained: torch.nn.Module, folder: Path) -> Path:
    torch.save(trained.state_dict(), path := folder / "adapted.pt")
    return path


def check_onnx(source: SourceModel) -> None:
    """Tries it before the training, which a failure afterwards would waste."""
    with tempfile.TemporaryDirectory() as folder:
        _write_onnx(source, _copy_plainly(source.network), Path(folder))


@contextlib.contextmanager
def _write_whole(folder: Path) -> Iterator[Path]:
    """The folder appears whole, or not at all."""
    check_new_folder(folder)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=folder.parent) as temporary:
            (draft := Path(temporary, "model")).mkdir()
            yield draft
            draft.rename(folder)
    except OSError as error:
        raise SettingError(f"Cannot write {folder} ({error.strerror}).") from error


def _copy_plainly(trained: Classifier) -> Classifier:
    network = copy.deepcopy(trained).cpu().eval()
    for tensor in network.parameters():
        tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)
    return network


def _write_timm(source: SourceModel, network: Classifier, folder: Path) -> Path:
    model = network.model
    # timm's own names come with WordNet ids and synonyms, which a plain list would lose.
    names = {} if source.labels == read_labels(model) else {"label_names": source.labels.names}
    save_for_hf(model, str(folder), names, None, True, data_config=source.preprocessing.to_timm())
    return folder


def _write_onnx(source: SourceModel, network: Classifier, folder: Path) -> Path:
    """It takes any number of normalised images, as the model does."""
    preprocessing, path = source.preprocessing, folder / "model.onnx"
    example = torch.zeros(2, len(preprocessing.mean), *preprocessing.size)
    names: dict[str, Any] = {"input_names": ["images"], "output_names": ["scores"]}
    names["dynamic_axes"] = {name: {0: "batch"} for name in ("images", "scores")}
    try:
        # The newer exporter needs one more package, and the older one warns of its age.
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            torch.onnx.export(network.model, (example,), path, dynamo=False, **names)
    except OSError:
        raise
    except Exception as error:  # The exporter fails with nearly every type.
        raise SettingError(
            f"{source.name} cannot be written as ONNX ({first_line(error)}): install the extra "
            "`onnx`, or leave out --onnx."
        ) from error
    return path
