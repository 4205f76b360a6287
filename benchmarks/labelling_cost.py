"""Times labelling against the two forward passes, as a 1,000-class stream grows past its bank."""

import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import click
import torch
from torch.nn.functional import normalize

from acclimate import Adapter, options
from acclimate.engines.encoder import Encoded
from benchmarks.features import FeatureCache, assets_option, cache_option
from benchmarks.harness import new_stream
from benchmarks.streams import BLURRED, NOISY, TRAIN, VAL, Case

_BANKS = 10


def vary_endlessly(images: Encoded, batch_size: int) -> Iterator[Encoded]:
    """Real features with fresh noise, so that no row is a repeat or a near-duplicate."""
    generator = torch.Generator().manual_seed(0)
    for start in range(0, 2**31, batch_size):
        picks = torch.randint(len(images), (batch_size,), generator=generator)
        batch = images.select(picks.tolist())
        noise = normalize(torch.randn(batch.generic_features.shape, generator=generator))
        noise = noise.to(batch.generic_features.device)
        ids = [str(start + at) for at in range(batch_size)]
        yield replace(
            batch, ids=ids, generic_features=normalize(batch.generic_features + noise / 2)
        )


@click.command()
@assets_option
@cache_option
def main(assets: Path, cache: Path) -> None:
    case = Case("", options.MODEL, [TRAIN, VAL, NOISY, BLURRED])
    images, _, _ = case.build(FeatureCache(assets, cache), [options.GENERIC], seed=0)
    encoder = Adapter(device="cpu").manager.encoder
    photos = sorted((assets / "data" / VAL.folder).glob("*/*.jpg"))[:64]
    prepared = [encoder.prepare(path) for path in photos]
    encoder.encode(prepared)
    click.echo("| batch | forward, ms | 2nd bank, ms | 10th bank, ms | share | slowest, ms | MB |")
    click.echo("| --- " * 7 + "|")
    for size in (1, 8, 32):
        encoder.encode(prepared[:size])
        started = time.perf_counter()
        for start in range(0, len(prepared), size):
            encoder.encode(prepared[start : start + size])
        forward = 1000 * (time.perf_counter() - started) / len(prepared)

        capacity = options.BANK_CAPACITY
        stream = new_stream(options.METHOD, capacity, shortcut=None)
        batches, times = vary_endlessly(images, size), torch.zeros(_BANKS, capacity // size)
        for step in range(times.numel()):
            batch, started = next(batches), time.perf_counter()
            stream.answer(batch)
            times.view(-1)[step] = 1000 * (time.perf_counter() - started)
        _, second, *_, last = (times.mean(1) / size).tolist()
        click.echo(
            f"| {size} | {forward:.1f} | {second:.2f} | {last:.2f} | {last / forward:.1%} "
            f"| {times[-1].max():.0f} | {stream.count_bytes() / 1e6:.0f} |"
        )


if __name__ == "__main__":
    main()
