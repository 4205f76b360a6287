"""Times the default beside the frozen model alone, through the library, on unshifted and shifted
streams.
"""

import io
import time
from pathlib import Path
from random import Random

import click

from acclimate import Adapter
from benchmarks import specialist_streams, streams
from benchmarks.features import FeatureCache, assets_option, cache_option
from benchmarks.specialist_sources import TRAINING_SETS
from benchmarks.tables import format_table

_IMAGES, _BATCH_SIZES = 384, (1, 8, 32)
_CASES = [
    ("blood-resnet", specialist_streams.BLOOD),
    ("blood-resnet", specialist_streams.NINE[2]),
    ("blood-mobilenet", specialist_streams.NINE[2]),
    ("pacs_photo", streams.SKETCH),
]


def _time(adapters: list[Adapter], files: list[bytes], batch_size: int) -> list[float]:
    """In turns, so that a change in the machine's speed falls on all."""
    seconds = [0.0] * len(adapters)
    for start in range(0, len(files), batch_size):
        for at, adapter in enumerate(adapters):
            started = time.perf_counter()
            adapter.predict(files[start : start + batch_size], stream=str(batch_size))
            seconds[at] += time.perf_counter() - started
    return seconds


@click.command()
@assets_option
@cache_option
def main(assets: Path, cache: Path) -> None:
    features, rows = FeatureCache(assets, cache), []
    for model, images in _CASES:
        count, files = len(features.paths(images)), []
        for position in streams.first(_IMAGES)([list(range(count))], [0] * count, Random(0)):
            features.view(images, position).save(file := io.BytesIO(), "JPEG", quality=95)
            files.append(file.getvalue())
        reference = assets / "data" / TRAINING_SETS.get(images.trade, "pacs/photo_train")
        folder = features.locate(model)
        adapters = [
            Adapter(folder, renormalise=False),
            Adapter(folder),
            Adapter(folder, reference=reference),
        ]
        for adapter in adapters:
            adapter.predict(files[:32], stream="warm-up")
        for batch_size in _BATCH_SIZES:
            alone, *others = _time(adapters, files, batch_size)
            name = f"{model} on {images.folder}+{images.corruption}".removesuffix("+none")
            ratios = (f"{each / alone:.2f}" for each in others)
            rows.append([name, str(batch_size), f"{1000 * alone / len(files):.1f}", *ratios])
    header = ["stream", "batch", "not renormalised, ms per image", "default", "with a reference"]
    click.echo(format_table(header, rows))


if __name__ == "__main__":
    main()
