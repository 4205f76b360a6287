"""Offline retraining: from a folder of unlabelled images to an adapted model."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, astuple
from pathlib import Path

from tqdm import tqdm

from acclimate.bank import read_label
from acclimate.bank.reference_loading import describe_reference, load_reference
from acclimate.classifiers.export import check_new_folder, check_onnx, export_every_form
from acclimate.classifiers.folders import scan_folder
from acclimate.classifiers.loading import Model, load_generics, load_source
from acclimate.classifiers.reference_files import ReferenceFiles, find_reference
from acclimate.classifiers.support import check_trainable
from acclimate.engines.devices import choose_device, limit_threads, trains_in_bf16
from acclimate.engines.encoder import Encoder
from acclimate.engines.runner import Runner
from acclimate.errors import SettingError
from acclimate.imaging.samples import Decoding
from acclimate.learners.trainer import Trainer
from acclimate.offline.collection import Collection
from acclimate.offline.forgetting import ReferenceCheck
from acclimate.offline.training import Training
from acclimate.offline.workspace import Workspace
from acclimate.options import ModelOptions, Schedule

# Fewer cannot be clustered, and training on the source's own answers teaches nothing.
_FEWEST_IMAGES = 64


def retrain(
    folder: Path,
    out: Path,
    options: ModelOptions,
    schedule: Schedule,
    report: Callable[[str], object],
    *,
    labels: Mapping[str, str | int] | None = None,
    onnx: bool = False,
) -> int:
    """Returns the number of images that it trained on. `labels` are true ones, by image id."""
    check_new_folder(out)
    decoding = Decoding(options.bit_depth, options.bands)
    scanned = scan_folder(folder, unlabelled=True)
    paths = scanned.paths
    for path, why in scanned.skipped.items():
        report(f"Skipped {path}: {why}")
    _check_count(len(paths), folder)
    labelled = None if options.reference is None else find_reference(options.reference)
    limit_threads()
    device, source = choose_device(options.device), load_source(options)
    report(f"Adapting {source.weights}, with {json.dumps(source.preprocessing.describe())}")
    check_trainable(source)
    if onnx:
        check_onnx(source)
    classes = {id_: read_label(each, source.labels) for id_, each in (labels or {}).items()}
    generics = load_generics(options.generic)
    reference = None
    if labelled:
        reference = load_reference(labelled, Encoder(source, generics, device, options))
        report(f"The reference has {describe_reference(reference)}")
    extractors = Runner(generics, device, options, source.preprocessing.decoded_side)

    beside = out.with_name(f"{out.name}.partial")
    workspace = Workspace(
        beside,
        _fingerprint(folder, paths, [source, *generics], schedule, decoding, labelled, classes),
    )
    with contextlib.closing(workspace):
        with tqdm(desc="Reading", total=len(paths), unit="image") as bar:
            collection, unreadable = Collection.scan(
                paths, extractors, workspace, classes, bar.update
            )
        # Training needs the device's memory that their engines hold.
        del extractors
        for reason in unreadable:
            report(f"Skipped {reason}")
        if len(collection) < _FEWEST_IMAGES:
            workspace.remove()
        _check_count(len(collection), folder)
        trainer = Trainer(source, device, bf16=trains_in_bf16(device, options.precision))
        if labels is not None:
            found = int((collection.labels >= 0).sum())
            report(f"Of {len(labels):,} labels, {found:,} give the class of an image in {folder}")
        check = labelled and ReferenceCheck(labelled, trainer, decoding)
        with tqdm(desc="Training", total=schedule.epochs * len(collection), unit="image") as bar:
            Training(trainer, collection, schedule, reference).run(workspace, bar.update)
        for line in check.compare() if check else ():
            report(line)
        for form, path in export_every_form(source, trainer.network, out, onnx=onnx).items():
            report(f"Wrote {path}: {form}")
        workspace.remove()
    return len(collection)


def _check_count(count: int, folder: Path) -> None:
    if count < _FEWEST_IMAGES:
        raise SettingError(
            f"{folder} has {count} distinct, readable images: give at least {_FEWEST_IMAGES}."
        )


def _fingerprint(
    folder: Path,
    paths: Sequence[Path],
    models: Sequence[Model],
    schedule: Schedule,
    decoding: Decoding,
    reference: ReferenceFiles | None,
    classes: Mapping[str, int],
) -> str:
    files = [
        (str(path.relative_to(folder)), path.exists() and path.stat().st_size) for path in paths
    ]
    run: list[object] = [files, [model.fingerprint for model in models], asdict(schedule)]
    run += [each for each in astuple(decoding) if each]
    if reference:
        run += [reference.class_names, [(p.name, p.stat().st_size) for p in reference.paths]]
    run += sorted(classes.items())
    return hashlib.sha256(json.dumps(run).encode()).hexdigest()
