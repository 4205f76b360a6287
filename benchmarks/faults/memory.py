"""Holds a server's peak memory against the formula in docs/operations.md. For Linux."""

import base64
import io
import multiprocessing
import random
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import imagecodecs
import numpy as np
import tifffile
from PIL import Image

from acclimate.imaging import decode_image, estimate_memory, identify_image
from acclimate.imaging.preprocessing import Preprocessing
from benchmarks.faults.pictures import draw_file
from benchmarks.harness import RedisServer, Server, as_form, serving

SMALL_LIMITS = {
    "max-queued-mb": 256,
    "max-body-mb": 128,
    "decode-memory": 512,
    "max-queue": 256,
    "stream-memory": 512,
    "step-images": 8,
    "step-memory": 1024,
}
# In MiB, for the default models.
_PER_QUEUED_IMAGE, _WEIGHTS, _PER_RUN, _STREAM = 1, 100, 500, 270


def read_peak_mb(pid: int | str = "self", *, reset: bool = False) -> int:
    if reset:
        Path(f"/proc/{pid}/clear_refs").write_text("5")
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) >> 10


def bound_mb(idle: int, largest_image: int, limits: Mapping[str, int]) -> int:
    return (
        idle
        + _PER_RUN
        + limits["max-queued-mb"]
        + 2 * max(limits["max-queued-mb"], limits["max-body-mb"])
        + max(limits["decode-memory"], largest_image, 3 * limits["max-body-mb"])
        + _PER_QUEUED_IMAGE * (limits["max-queue"] + 512)
        + 2 * limits["stream-memory"]
        + 14 * _STREAM
        + limits["step-memory"]
        + 3 * _WEIGHTS
    )


def _save(image: Image.Image, format: str, **options: object) -> bytes:
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def _draw_kinds(side: int) -> Iterator[tuple[str, bytes]]:
    rgb = Image.open(io.BytesIO(draw_file(random.Random(0), (side, side), "BMP")))
    (turned := Image.Exif())[0x0112] = 6
    rgba, deep = rgb.convert("RGBA"), np.asarray(rgb.convert("RGBA")).astype(np.uint16) * 257
    linear = bytes(imagecodecs.cms_profile("rgb", gamma=1.0, **_PRIMARIES))
    yield "progressive JPEG", _save(rgb, "JPEG", progressive=True, subsampling=0)
    yield "PNG", _save(rgb, "PNG", compress_level=1)
    yield "PNG, alpha, ICC, turned", _save(rgba, "PNG", icc_profile=linear, exif=turned)
    yield "16-bit PNG, alpha", bytes(imagecodecs.png_encode(deep, level=1))
    for name, format in (("WebP", "WEBP"), ("AVIF", "AVIF"), ("HEIC", "HEIF")):
        yield f"{name}, alpha", _save(rgba, format, method=0, speed=10, exif=turned.tobytes())
    yield "16-bit JPEG 2000", bytes(imagecodecs.jpeg2k_encode(deep[..., :3].copy(), level=40))
    tifffile.imwrite(file := io.BytesIO(), deep, compression="zlib", iccprofile=linear)
    yield "16-bit TIFF, alpha, ICC", file.getvalue()


_PRIMARIES: dict[str, Any] = {
    "whitepoint": (0.3127, 0.329),
    "primaries": (0.64, 0.33, 0.3, 0.6, 0.15, 0.06),
}


def _measure_decoding(file: bytes) -> tuple[int, int]:
    estimate, before = estimate_memory(file, 256), read_peak_mb(reset=True)
    identify_image(picture := decode_image(file, min_side=256))
    Preprocessing().crop(picture)
    return estimate >> 20, read_peak_mb() - before


def measure_decoding() -> Iterator[list[str]]:
    """Each kind of file, with its estimate and what it took in a new process."""
    for name, file in _draw_kinds(4000):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            yield [name, *map(str, process.submit(_measure_decoding, file).result())]


def _post_together(server: Server, posts: list[Callable[[], httpx.Response]]) -> str:
    with ThreadPoolExecutor(len(posts)) as clients:
        statuses = Counter(clients.map(lambda post: post().status_code, posts))
    return ", ".join(f"{count} × {status}" for status, count in sorted(statuses.items()))


def measure_server(redis: RedisServer, threads: int) -> Iterator[list[str]]:
    """Each load, with its replies, the peak so far, and the bound."""
    flags = [part for name, value in SMALL_LIMITS.items() for part in (f"--{name}", value)]
    flags += ["--state", redis.address, "--log-level", "warning"]
    rng, huge = random.Random(0), _save(Image.new("RGBA", (8900, 8900), "grey"), "PNG")
    padded = base64.b64encode(draw_file(rng) + bytes(90 << 20))
    with serving(*flags, env={"OMP_NUM_THREADS": str(threads)}) as server:
        idle = read_peak_mb(server.process.pid, reset=True)
        bound = bound_mb(idle, estimate_memory(huge, None) >> 20, SMALL_LIMITS)

        def post_small(stream: str, count: int) -> Callable[[], httpx.Response]:
            files = as_form([draw_file(rng) for _ in range(count)])
            return partial(server.post, f"/predict?stream={stream}", files=files)

        def report(name: str, posts: list[Callable[[], httpx.Response]]) -> list[str]:
            replies = _post_together(server, posts)
            return [name, replies, f"{read_peak_mb(server.process.pid):,}", f"{bound:,}"]

        yield ["Idle", "", f"{idle:,}", f"{bound:,}"]
        pngs = [partial(server.post, "/predict", content=huge)] * 5
        bodies = [partial(server.post, "/predict", content=b'{"images": ["%s"]}' % padded)] * 2
        yield report("Five PNGs of 79 megapixels", [*pngs])
        yield report("Two JSON bodies of 120 MiB", [*bodies])
        for name in "abcdef":
            server.put(f"/streams/{name}", json={"learner": "pstarc"}).raise_for_status()
        learners = [post_small(name, 16) for name in "abcdef"]
        yield report("Six pSTarC streams, most from the store", learners)
        with redis.broken():
            time.sleep(2)
            others = [post_small(name, 16) for name in "abcdef"]
            others += [post_small(str(number), 64) for number in range(8)]
            yield report("All that at once, with the store down", [*pngs, *bodies, *others])
