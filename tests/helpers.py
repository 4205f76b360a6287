"""Pictures, features and processes that the tests make for themselves."""

import io
import os
import re
import subprocess
import sys
from contextlib import contextmanager

import httpx
import numpy as np
import pytest
import torch
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from torch.nn.functional import normalize

from acclimate.encoder import Encoded
from acclimate.search import search_torch
from acclimate.stream import Stream

CLASSES = ["cat", "Dog", "crème brûlée"]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]


def picture(seed=0, size=(96, 64)):
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 6, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def saved(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def files(*seeds):
    return [("images", (f"{seed}.png", saved(picture(seed)))) for seed in seeds]


def encoded(count, seed=0, classes=5, device="cpu"):
    """Noisy clusters, one a class. The class of image i is i % classes."""
    centres = torch.Generator().manual_seed(12345)
    noise = torch.Generator().manual_seed(seed)
    truth = torch.arange(count) % classes

    def cluster(width, spread):
        points = torch.randn(classes, width, generator=centres)[truth]
        return normalize(points + spread * torch.randn(count, width, generator=noise)).to(device)

    logits = 2 * torch.eye(classes)[truth] + 1.5 * torch.randn(count, classes, generator=noise)
    ids = [f"{seed}/{at}" for at in range(count)]
    return Encoded(ids, logits.to(device), cluster(24, 2.0), cluster(64, 0.8))


def new_stream(method="consensus", capacity=2048):
    return Stream("test", method=method, bank_capacity=capacity, search=search_torch)


def answer(stream, images, batch_size=None):
    batches = torch.arange(len(images)).split(batch_size or len(images))
    return torch.cat([stream.answer(images.select(at.tolist())).probabilities for at in batches])


def command(*arguments):
    return [sys.executable, "-m", "acclimate_service", *map(str, arguments)]


def run(*arguments, env=None):
    return subprocess.run(
        command(*arguments),
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
        timeout=600,
    )


@contextmanager
def serving(*arguments, env=None, program=None):
    """A real server process on a free port. Yields a client; `client.banner` is what it printed."""
    line = [*(program or command()), "serve", "--port", "0", *map(str, arguments)]
    environment = os.environ | (env or {})
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            banner = ""
            while "curl" not in banner:
                printed = process.stdout.readline()
                assert printed, f"the server exited with {process.wait()}"
                banner += printed
            with httpx.Client(base_url=re.search(r"http://\S+", banner)[0], timeout=300) as client:
                client.banner = banner
                yield client
        finally:
            process.terminate()


def read_metrics(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {
        (sample.name, *(sample.labels[key] for key in sorted(sample.labels))): sample.value
        for family in families
        for sample in family.samples
    }
