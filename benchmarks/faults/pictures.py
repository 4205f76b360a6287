"""Image files without end, sound and damaged."""

import io
import random

import pillow_heif
from PIL import Image

FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "TIFF")


def draw_file(rng: random.Random, size: tuple[int, int] = (64, 48), format: str = "JPEG") -> bytes:
    pillow_heif.register_heif_opener()
    Image.frombytes("RGB", (6, 4), rng.randbytes(72)).resize(size).save(
        file := io.BytesIO(), format
    )
    return file.getvalue()


def damage(file: bytes, rng: random.Random) -> bytes:
    """Changes, drops, repeats or cuts off a few bytes, mostly in the header."""
    damaged = bytearray(file)
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(1 + min(len(damaged), rng.choice([32, 256, len(damaged)])))
        end = at + rng.choice([1, 2, 4, 64])
        new = [rng.randbytes(end - at), b"\xff" * (end - at), bytes(end - at), damaged[at:end] * 2]
        damaged[at : end if rng.random() < 0.9 else None] = rng.choice([*new, b""])
    return bytes(damaged)
