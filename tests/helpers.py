"""Pictures, features and processes that the tests make for themselves."""

import io
import os
import shutil
import struct
import subprocess
import zlib
from dataclasses import replace

import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn.functional import normalize

from acclimate.engines.encoder import Encoded
from acclimate.imaging.preprocessing import Preprocessing
from acclimate.learners import find_learner
from acclimate.learners.trainer import Trainer
from benchmarks import harness
from benchmarks.harness import command, load_model

CLASSES = ["cat", "Dog", "crème brûlée"]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]


def picture(seed=0, size=(96, 64)):
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 6, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def saved(image, format="PNG", **options):
    buffer = io.BytesIO()
    if format == "HEIF":
        # Not through Pillow, where it would take the place of the decoder that is under test.
        heif = pillow_heif.from_pillow(image)
        heif.save(buffer, **options)
    else:
        image.save(buffer, format, **options)
    return buffer.getvalue()


def distance(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second, float)).mean()


def with_chunk(png, kind, content, *, at_end=False):
    at, body = len(png) - 12 if at_end else 33, kind + content
    chunk = struct.pack(">I", len(content)) + body + struct.pack(">I", zlib.crc32(body))
    return png[:at] + chunk + png[at:]


def png_claiming(side):
    data = saved(picture())
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def pictures(*seeds):
    return [picture(seed) for seed in seeds]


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


def new_stream(method="consensus", capacity=2048, create_learner=None, **settings):
    return harness.new_stream(method, capacity, create_learner or create_toy_learner, **settings)


def answer(stream, images, batch_size=None):
    batches = torch.arange(len(images)).split(batch_size or len(images))
    return torch.cat([stream.answer(images.select(at.tolist())).probabilities for at in batches])


def run(*arguments, env=None):
    return subprocess.run(
        command(*arguments),
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
        timeout=1200,
    )


def find_program(name):
    """Where it is missing the test skips, except in CI."""
    return shutil.which(name) or skip_outside_ci(f"needs {name} on PATH")


def skip_outside_ci(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def toy_module(classes=5):
    """Small, with the same weights every time, and with BatchNorm1d, which fails on one image."""
    module = nn.Sequential(
        nn.Flatten(), nn.Linear(48, 24), nn.BatchNorm1d(24), nn.ReLU(), nn.Linear(24, classes)
    )
    for layer in (module[1], module[4]):
        for parameter in layer.parameters():
            parameter.data = (0.3 * torch.arange(parameter.numel()).square().sin()).view_as(
                parameter
            )
    return module


TOY_PREPROCESSING = Preprocessing(size=(4, 4))
_toy_source = load_model(toy_module(), preprocessing=TOY_PREPROCESSING)


def create_toy_learner(name):
    return find_learner(name)(Trainer(_toy_source, torch.device("cpu"), bf16=False))


def with_crops(images):
    """Each crop is a picture of its image's generic features."""
    crops = (128 + 400 * images.generic_features[:, :48]).clamp(0, 255).byte().view(-1, 3, 4, 4)
    return replace(images, crops=crops.unbind())
