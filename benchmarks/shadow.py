"""Times shadow mode beside live mode, and compares both with the model in plain fp32."""

import io
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import click
import torch
from PIL import Image

from acclimate import Adapter, options
from acclimate.classifiers.folders import scan_folder
from benchmarks.tables import format_table

_IMAGES, _PHOTOS, _BATCH_SIZE = 256, 32, 8
_PHOTO_SIZE = (4000, 3000)


def _enlarge(path: Path) -> bytes:
    Image.open(path).convert("RGB").resize(_PHOTO_SIZE).save(photo := io.BytesIO(), "JPEG")
    return photo.getvalue()


@torch.no_grad()
def _compare(adapter: Adapter, files: Sequence[bytes]) -> Iterator[list[str]]:
    source = adapter.manager.encoder.source
    crops = [source.preprocessing.crop(Image.open(io.BytesIO(f)).convert("RGB")) for f in files]
    normalise = source.preprocessing.normaliser()
    outputs = torch.cat([source.network(normalise(crop[None]))[0] for crop in crops])
    own = source.outputs.read_scores(outputs)
    seconds = {"live": 0.0, "shadow": 0.0}
    answers = {mode: list[tuple[int, float]]() for mode in seconds}
    for mode in seconds:
        adapter.configure(mode, shadow=mode == "shadow")
        adapter.predict(files[0], stream=mode)
    # In turns, so that a change in the machine's speed falls on both.
    for start in range(0, len(files), _BATCH_SIZE):
        for mode in seconds:
            started = time.perf_counter()
            found = adapter.predict(files[start : start + _BATCH_SIZE], stream=mode)
            seconds[mode] += time.perf_counter() - started
            answers[mode] += [(each.source.class_index, each.source.confidence) for each in found]
    for mode in seconds:
        adapter.forget(mode)
        classes, confidences = map(torch.tensor, zip(*answers[mode], strict=True))
        yield [
            mode,
            f"{len(files) / seconds[mode]:.1f}",
            f"{int((classes == own.argmax(1)).sum())} of {len(files)}",
            f"{(confidences - own.amax(1)).abs().max():.6f}",
        ]


@click.command()
@click.option("--images", required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--model", default=options.MODEL)
def main(images: Path, model: str) -> None:
    found = scan_folder(images, unlabelled=True).paths
    paths, adapter = found[:: max(1, len(found) // _IMAGES)][:_IMAGES], Adapter(model)
    loads = {
        "as stored": [path.read_bytes() for path in paths],
        "12 megapixels": list(map(_enlarge, paths[:: max(1, len(paths) // _PHOTOS)])),
    }
    rows = [[name, *row] for name, files in loads.items() for row in _compare(adapter, files)]
    header = ["images", "mode", "images per second", "same class", "largest error in confidence"]
    click.echo(format_table(header, rows))


if __name__ == "__main__":
    main()
