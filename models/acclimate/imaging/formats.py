"""Tells a file's format from its first bytes, never from its name."""

import importlib
import pkgutil
from pathlib import Path

from PIL import Image

from acclimate.errors import ImageError, first_line
from acclimate.imaging.image_file import OVER_PILLOWS_LIMIT, ImageFile
from acclimate.options import MAX_PIXELS

# By Pillow's name: its plugin, and our reader. Both are imported on first use.
_FORMATS = {
    "JPEG": ("JpegImagePlugin", "image_file:JpegFile"),
    "PNG": ("PngImagePlugin", "png:PngFile"),
    "WEBP": ("WebPImagePlugin", "image_file:ImageFile"),
    "BMP": ("BmpImagePlugin", "image_file:ImageFile"),
    "GIF": ("GifImagePlugin", "image_file:ImageFile"),
    "TIFF": ("TiffImagePlugin", "tiff:TiffFile"),
    "JPEG2000": ("Jpeg2KImagePlugin", "jpeg2000:Jpeg2000File"),
    "PPM": ("PpmImagePlugin", "netpbm:NetpbmFile"),
    "AVIF": ("AvifImagePlugin", "image_file:ImageFile"),
    "HEIF": ("", "image_file:ImageFile"),
}
HAVE_OWN_READER = ("PNG", "TIFF", "JPEG2000", "PPM")
_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".heic", ".heif", ".gif", ".bmp"}
    | {".tif", ".tiff", ".jp2", ".j2k", ".pbm", ".pgm", ".ppm", ".pnm"}
)
# Their signatures are two letters, with which a text can start too.
_WEAK_SIGNATURES = ("BMP", "PPM")
_HEADER_BYTES = 4096


def open_file(data: bytes, min_side: int | None) -> ImageFile:
    failure = None
    # AVIF and HEIC can start alike.
    for name in _match_formats(data):
        reader = pkgutil.resolve_name(f"acclimate.imaging.{_FORMATS[name][1]}")
        try:
            file: ImageFile = reader(data, Image.OPEN[name][0])
        except ImageError, MemoryError:
            raise
        except OVER_PILLOWS_LIMIT:
            failure = f"more than the limit of {MAX_PIXELS:,} pixels"
        except Exception as error:
            failure = f"starts like a {name} file, but cannot be read ({first_line(error)})"
        else:
            file.reduce(min_side)
            return file
    raise ImageError(failure or _describe_other(data))


def check_is_image(path: Path) -> None:
    """Raises for a file that neither is named as an image nor starts as one."""
    if path.suffix.lower() in _SUFFIXES:
        return
    if not path.is_file():
        raise ImageError("not a regular file")
    try:
        with path.open("rb") as file:
            start = file.read(_HEADER_BYTES)
    except OSError as error:
        raise ImageError(f"cannot be read ({error.strerror})") from error
    if set(_match_formats(start)) <= set(_WEAK_SIGNATURES):
        open_file(start, None)


def _match_formats(data: bytes) -> list[str]:
    matches = []
    for name, (plugin, _) in _FORMATS.items():
        if name not in Image.OPEN and plugin:
            importlib.import_module(f"PIL.{plugin}")
        elif name not in Image.OPEN and data[4:8] == b"ftyp":
            importlib.import_module("pi_heif").register_heif_opener()
        _, accepts = Image.OPEN.get(name, (None, None))
        if accepts and accepts(data[:16]) is True:
            matches.append(name)
            if name != "AVIF":
                break
    return matches


def _describe_other(data: bytes) -> str:
    if not data:
        return "the file is empty"
    if data[128:132] == b"DICM":
        return "a DICOM file, which is not read: export its picture as PNG, as you did for training"
    return "not a JPEG, PNG, WebP, AVIF, HEIC, GIF, BMP, TIFF, JPEG 2000 or PGM/PPM image"
