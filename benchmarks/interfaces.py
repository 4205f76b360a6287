"""Times each way of reaching a server, and checks other runtimes' models against those runtimes."""

import base64
import contextlib
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
import transformers
import tritonclient.http as triton
from PIL import Image

from acclimate import Adapter, Client
from acclimate.classifiers import onnx_models
from acclimate.classifiers.folders import scan_folder
from benchmarks.faults.cluster import KEY, running_cluster
from benchmarks.harness import RedisServer, Server, as_form, command, serving
from benchmarks.tables import format_table

_IMAGES = 256
_BATCH_SIZES = (1, 32)

type Send = Callable[[Sequence[Path], str], object]


def _list_ways(server: Server, stack: contextlib.ExitStack) -> dict[str, Send]:
    address, headers = server.base_url.netloc.decode(), {"Authorization": f"Bearer {KEY}"}
    client = stack.enter_context(Client(address, api_key=KEY))
    protocol = stack.enter_context(triton.InferenceServerClient(address))

    def post(paths: Sequence[Path], stream: str) -> None:
        files = as_form([path.read_bytes() for path in paths])
        server.post(f"/predict?stream={stream}", files=files, headers=headers).raise_for_status()

    def infer(paths: Sequence[Path], stream: str, *, binary: bool) -> None:
        files = [path.read_bytes() for path in paths]
        elements = np.array(files if binary else list(map(base64.b64encode, files)), object)
        tensor = triton.InferInput("images", [len(paths)], "BYTES")
        tensor.set_data_from_numpy(elements, binary_data=binary)
        # It adds its own headers to those that it is given.
        protocol.infer("acclimate", [tensor], sequence_id=stream, headers=dict(headers))

    return {
        "`/predict`, multipart": post,
        "`Client`": lambda paths, stream: client.predict(paths, stream=stream),
        "`tritonclient`, binary": partial(infer, binary=True),
        "`tritonclient`, JSON": partial(infer, binary=False),
    }


def _time(send: Send, paths: Sequence[Path], stream: str) -> Iterator[str]:
    send(paths[:8], "warm-up")
    for size in _BATCH_SIZES:
        started = time.perf_counter()
        for start in range(0, len(paths), size):
            send(paths[start : start + size], f"{stream}-{size}")
        yield f"{len(paths) / (time.perf_counter() - started):.1f}"


def _time_interfaces(paths: Sequence[Path], folder: Path) -> Iterator[list[str]]:
    with RedisServer(folder) as redis:
        flags = "--state", redis.address, "--log-level", "warning", "--api-key", KEY
        with serving(*flags) as server, contextlib.ExitStack() as stack:
            for number, (name, send) in enumerate(_list_ways(server, stack).items()):
                yield [name, *_time(send, paths, str(number))]
            rates = []
            for some in (paths[:1], paths):
                line = command("predict", *some, "--url", server.base_url, "--api-key", KEY)
                started = time.perf_counter()
                subprocess.run(line, check=True, stdout=subprocess.DEVNULL)
                rates.append(f"{len(some) / (time.perf_counter() - started):.1f}")
            yield ["`acclimate predict`, with its start", *rates]
        settings = {"state": redis.address, "log_level": "warning"}
        with (
            running_cluster(settings, replicas=1, cpus=2) as cluster,
            contextlib.ExitStack() as stack,
        ):
            yield [
                "`Client`, through Ray Serve",
                *_time(_list_ways(cluster, stack)["`Client`"], paths, "ray"),
            ]


def _compare(model: str | Path, precision: str, paths: Sequence[Path], own: list[int]) -> list[str]:
    adapter = Adapter(model, precision=precision)
    adapter.warm_up()
    started = time.perf_counter()
    batches = (paths[start : start + 32] for start in range(0, len(paths), 32))
    found = [each.source.class_index for batch in batches for each in adapter.predict(batch)]
    rate = len(paths) / (time.perf_counter() - started)
    same = sum(a == b for a, b in zip(found, own, strict=True))
    return [str(adapter.manager.encoder.engines[0]), f"{same} of {len(paths)}", f"{rate:.1f}"]


@torch.no_grad()
def _check_runtimes(paths: Sequence[Path], folder: Path) -> Iterator[list[str]]:
    for name in ("google/vit-base-patch16-224", "microsoft/resnet-50"):
        model: Any = transformers.AutoModelForImageClassification.from_pretrained(name)
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        pixels = [
            processor(Image.open(p).convert("RGB"), return_tensors="pt").pixel_values for p in paths
        ]
        own = [int(model(each).logits.argmax()) for each in pixels]
        for precision in ("auto", "bf16"):
            yield [f"`{name}`", precision, *_compare(name, precision, paths, own)]
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (pixels[0],), file := folder / "model.onnx", dynamo=False)
    processor.save_pretrained(folder)
    session = onnx_models.onnxruntime.InferenceSession(file)
    own = [
        int(session.run(None, {session.get_inputs()[0].name: each.numpy()})[0].argmax())
        for each in pixels
    ]
    yield ["The same, as an ONNX file", "auto", *_compare(file, "auto", paths, own)]


@click.command()
@click.option("--images", required=True, type=click.Path(exists=True, path_type=Path))
def main(images: Path) -> None:
    found = scan_folder(images, unlabelled=True).paths
    paths = found[:: max(1, len(found) // _IMAGES)][:_IMAGES]
    with tempfile.TemporaryDirectory() as folder:
        header = ["interface", *(f"{size} per request" for size in _BATCH_SIZES)]
        click.echo(format_table(header, _time_interfaces(paths, Path(folder))), nl=False)
        header = ["model", "precision", "engine", "same top class", "images per second"]
        click.echo("\n\n" + format_table(header, _check_runtimes(paths, Path(folder))))


if __name__ == "__main__":
    main()
