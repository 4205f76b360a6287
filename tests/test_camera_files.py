"""Files of industrial cameras, microscopes and satellites: many bits, bands and pages."""

import io
import json

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image

import acclimate
from acclimate import ImageError, SettingError
from acclimate.imaging import decode_image, encode_image
from acclimate.imaging.samples import Decoding
from benchmarks.harness import serving
from tests.helpers import distance, picture, run, saved, with_chunk

RGB, GREY, OTHER = np.asarray(picture()), np.asarray(picture().convert("L")), np.asarray(picture(1))


def deepen(pixels, bits):
    return (pixels / 255 * (2**bits - 1)).round().astype(np.uint16)


def tiff(array, photometric=None, **options):
    photometric = photometric or ("rgb" if array.ndim == 3 else "minisblack")
    tifffile.imwrite(file := io.BytesIO(), array, photometric=photometric, **options)
    return file.getvalue()


def netpbm(array, maxval=65535, as_text=False):
    kind = (2 if as_text else 5) + (array.ndim == 3)
    header = f"P{kind}\n# a camera\n{array.shape[1]} {array.shape[0]}\n{maxval}\n".encode()
    if as_text:
        return header + " ".join(map(str, array.flat)).encode() + b"\n"
    return header + array.astype(">u2" if maxval > 255 else "u1").tobytes()


def is_exactly(stored, pixels, **settings):
    decoded = decode_image(stored, Decoding(**settings))
    return distance(decoded, Image.fromarray(pixels).convert("RGB")) == 0


UNSTATED = {
    "png": imagecodecs.png_encode,
    "tiff": tiff,
    "big-endian lzw tiff": lambda array: tiff(array, byteorder=">", compression="lzw"),
    "jpeg 2000": lambda array: imagecodecs.jpeg2k_encode(array, reversible=True),
    "netpbm": netpbm,
    "netpbm as text": lambda array: netpbm(array, as_text=True),
    "opened png": lambda array: Image.open(io.BytesIO(imagecodecs.png_encode(array))),
    "array": lambda array: array,
    "array from a client": encode_image,
}
STATED = {
    "unscaled png": lambda array, bits: with_sbit(array, bits),
    "scaled png": lambda array, bits: with_sbit(array << (16 - bits), bits),
    "tiff": lambda array, bits: tiff(array, extratags=[(281, "H", 1, 2**bits - 1)]),
    "ome-tiff": lambda array, bits: tiff(array, ome=True, metadata={"SignificantBits": bits}),
    "jpeg 2000": lambda array, bits: imagecodecs.jpeg2k_encode(
        array, reversible=True, bitspersample=bits
    ),
    "netpbm": lambda array, bits: netpbm(array, 2**bits - 1),
}
grey_and_rgb = pytest.mark.parametrize("pixels", [GREY, RGB], ids=["grey", "rgb"])


def with_sbit(array, bits):
    content = bytes([bits] * (3 if array.ndim == 3 else 1))
    return with_chunk(imagecodecs.png_encode(array), b"sBIT", content)


@grey_and_rgb
@pytest.mark.parametrize("write", UNSTATED.values(), ids=UNSTATED)
def test_unused_top_bits_are_refused_until_the_depth_is_given(write, pixels):
    assert is_exactly(write(deepen(pixels, 16)), pixels)
    for bits in (10, 12, 14):
        with pytest.raises(ImageError, match="--bit-depth 12"):
            decode_image(write(deepen(pixels, bits)))
        assert is_exactly(write(deepen(pixels, bits)), pixels, bit_depth=bits)
    with pytest.raises(ImageError, match="more than --bit-depth 12 allows"):
        decode_image(write(deepen(pixels, 14)), Decoding(12))


@grey_and_rgb
@pytest.mark.parametrize("write", STATED.values(), ids=STATED)
@pytest.mark.parametrize("bits", [10, 12, 14])
def test_a_stated_depth_is_honoured_over_the_setting(write, pixels, bits):
    assert is_exactly(write(deepen(pixels, bits), bits), pixels)
    assert is_exactly(write(deepen(pixels, bits), bits), pixels, bit_depth=9)


def test_a_tiff_of_packed_12_bit_samples():
    first, second = deepen(GREY, 12).reshape(-1, 2).T
    packed = np.stack([first >> 4, first << 4 | second >> 8, second], 1).astype(np.uint8)
    file = io.BytesIO(tiff(packed.reshape(64, 144), metadata=None))
    with tifffile.TiffFile(file) as opened:
        opened.pages[0].tags["BitsPerSample"].overwrite(12)
        opened.pages[0].tags["ImageWidth"].overwrite(96)
    assert is_exactly(file.getvalue(), GREY)


def test_dark_frames_are_not_brightened():
    dark = GREY // 20
    assert is_exactly(tiff(deepen(dark, 16)), dark, bit_depth=16)
    assert is_exactly(tiff(deepen(dark, 12)), dark, bit_depth=12)
    assert is_exactly(tiff(deepen(0 * dark, 12)), 0 * dark)
    with pytest.raises(ImageError, match="--bit-depth"):
        decode_image(with_sbit(deepen(dark, 12) << 4, 12))


@pytest.mark.parametrize("value", [4096, 32767, 65535])
def test_a_bad_pixel_does_not_pass_for_16_bits(value):
    frame, expected = deepen(GREY, 12), GREY.copy()
    frame[3, 3], expected[3, 3] = value, 255
    assert is_exactly(with_sbit(frame, 12), expected)
    with pytest.raises(ImageError, match="--bit-depth"):
        decode_image(tiff(frame))
    assert is_exactly(tiff(frame), expected, bit_depth=12)


def test_a_png_that_was_scaled_in_proportion_is_read_as_16_bits():
    scaled = (deepen(GREY // 5, 12) / 4095 * 65535).round().astype(np.uint16)
    assert is_exactly(with_sbit(scaled, 12), GREY // 5, bit_depth=12)


def test_deep_grey_heic():
    heif = pillow_heif.from_bytes("I;16", GREY.shape[::-1], deepen(GREY, 16).tobytes())
    heif.save(file := io.BytesIO(), quality=95)
    assert distance(decode_image(file.getvalue()).convert("L"), GREY) < 2


def test_a_deep_png_is_turned_by_exif_that_follows_its_pixels():
    (exif := Image.Exif())[274] = 6
    stored = imagecodecs.png_encode(np.ascontiguousarray(np.rot90(deepen(RGB, 16))))
    assert is_exactly(with_chunk(stored, b"eXIf", exif.tobytes()[6:], at_end=True), RGB)


def test_bands_are_chosen_from_a_jpeg_compressed_tiff():
    decoded = decode_image(tiff(RGB, compression="jpeg"), Decoding(bands=[3, 2, 1]))
    assert distance(decoded, RGB[..., ::-1]) < 5


def test_the_depth_leaves_8_bit_files_and_odd_scales_alone():
    assert is_exactly(saved(picture()), RGB, bit_depth=12)
    assert is_exactly(netpbm((RGB / 255 * 1000).round(), 1000), RGB)
    assert is_exactly(netpbm(GREY // 17, 15), GREY // 17 * 17)


def with_thumbnail(picture, *, marked=True, below=False, **options):
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        subifds = 1 if below else None
        writer.write(OTHER[::4, ::4], subfiletype=int(marked), subifds=subifds, metadata=None)
        writer.write(picture, metadata=None, **options)
    return file.getvalue()


WITH_INFRARED = np.dstack([RGB, OTHER[..., 0]])
CUT_OUT = np.dstack([RGB, np.where(GREY > 100, 255, 0).astype(np.uint8)])
PALETTE = np.tile(np.arange(256, dtype=np.uint16) * 257, (3, 1))
TIFFS = {
    "white is zero": (tiff(255 - GREY, "miniswhite"), GREY),
    "16-bit white is zero": (tiff(65535 - deepen(GREY, 16), "miniswhite"), GREY),
    "a marked thumbnail first": (with_thumbnail(RGB), RGB),
    "an unmarked thumbnail first": (with_thumbnail(RGB, marked=False), RGB),
    "the picture below its thumbnail": (with_thumbnail(RGB, below=True), RGB),
    "a palette after a thumbnail": (with_thumbnail(GREY, colormap=PALETTE), GREY),
    "several frames": (tiff(np.stack([RGB, OTHER]), "rgb", metadata={"axes": "TYXS"}), RGB),
    "planes": (tiff(deepen(RGB, 16).transpose(2, 0, 1), planarconfig="separate"), RGB),
    "tiles": (tiff(RGB, tile=(32, 32), compression="zstd"), RGB),
    "turned": (tiff(np.rot90(deepen(RGB, 16)), extratags=[(274, "H", 1, 6)]), RGB),
    "an untagged fourth band": (tiff(WITH_INFRARED, extrasamples=["unspecified"]), RGB),
    "one frame of a batch": (tiff(GREY[None], "minisblack"), GREY),
    "colour frames": (tiff(np.stack([RGB, OTHER]), "rgb"), RGB),
    "8-bit alpha in 16 bits": (tiff(np.dstack([deepen(RGB, 16), 0 * GREY + 255])), RGB),
    "real alpha": (tiff(CUT_OUT), np.where(CUT_OUT[..., 3:], RGB, 255)),
    "real 16-bit alpha": (tiff(deepen(CUT_OUT, 16)), np.where(CUT_OUT[..., 3:], RGB, 255)),
}


@pytest.mark.parametrize(("stored", "pixels"), TIFFS.values(), ids=TIFFS)
def test_a_tiff_gives_the_picture_that_a_viewer_shows(stored, pixels):
    assert is_exactly(stored, pixels)


SIX_BANDS = np.dstack([OTHER, RGB[..., ::-1]])
BANDS = {
    "infrared as alpha": (tiff(WITH_INFRARED), [1, 2, 3]),
    "16-bit infrared as alpha": (tiff(deepen(WITH_INFRARED, 16)), [1, 2, 3]),
    "infrared in jpeg 2000": (imagecodecs.jpeg2k_encode(WITH_INFRARED, reversible=True), [1, 2, 3]),
    "six bands": (tiff(SIX_BANDS, "minisblack", planarconfig="contig"), [6, 5, 4]),
    "three untagged bands": (tiff(RGB, "minisblack", planarconfig="contig"), [1, 2, 3]),
}


@pytest.mark.parametrize(("stored", "bands"), BANDS.values(), ids=BANDS)
def test_unclear_bands_are_refused_until_they_are_chosen(stored, bands):
    with pytest.raises(ImageError, match="--bands 1,2,3"):
        decode_image(stored)
    assert is_exactly(stored, RGB, bands=bands)
    assert is_exactly(stored, RGB[..., 1], bands=bands[1:2])
    with pytest.raises(ImageError, match="asks for band 7"):
        decode_image(stored, Decoding(bands=[7]))


REFUSED = {
    "8-bit signed": tiff((GREY - 128).astype(np.int8)),
    "16-bit signed": tiff(GREY.astype(np.int16) - 128),
    "32-bit floating-point": tiff(RGB / np.float32(255)),
    "64-bit floating-point": tiff(GREY / 255),
    "16-bit floating-point": tiff((GREY / 255).astype(np.float16)),
    "32-bit unsigned values leave": tiff(GREY.astype(np.uint32)),
    "32-bit unsigned numbers": tiff(GREY.astype(np.uint32) << 24),
    "tagged as alpha": tiff(np.dstack([RGB, 0 * GREY])),
    "channels on separate pages": tiff(SIX_BANDS.transpose(2, 0, 1), "minisblack"),
    "a stack of shape": tiff(np.stack([GREY] * 2), "minisblack", imagej=True),
    "raw file": with_thumbnail(deepen(GREY, 12), below=True, photometric="cfa"),
    "starts like a TIFF": b"II*\0" + bytes(100),
}


@pytest.mark.parametrize(("cause", "stored"), REFUSED.items(), ids=REFUSED)
def test_what_has_no_one_picture_is_refused_with_the_true_cause(cause, stored):
    with pytest.raises(ImageError, match=cause):
        decode_image(stored)


@pytest.mark.parametrize("settings", [{"bit_depth": 4096}, {"bands": [0]}, {"bands": "321"}])
def test_wrong_settings_are_refused_by_name(settings):
    with pytest.raises(SettingError, match=next(iter(settings))):
        acclimate.Adapter(**settings)


def test_the_settings_reach_a_server_and_a_replay_against_it(tiny_flags, tmp_path):
    for depth, array in (("deep", deepen(WITH_INFRARED, 12)), ("plain", RGB[..., ::-1])):
        (tmp_path / depth).mkdir()
        (tmp_path / depth / "frame").write_bytes(
            tiff(array) if depth == "deep" else saved(Image.fromarray(array))
        )
    with (
        serving(*tiny_flags, "--bit-depth", 12, env={"ACCLIMATE_BANDS": "3,2,1"}) as server,
        acclimate.Client(str(server.base_url)) as client,
    ):
        deep, plain = client.predict(sorted(tmp_path.glob("*/frame")))
        assert (deep.id, client.model().bit_depth) == (plain.id, 12)
        assert client.predict(deepen(RGB, 12))[0].id == client.predict(RGB)[0].id
        flags = "--url", server.base_url, "--corrupt", "blur", "--json", "-"
        assert json.loads(run("replay", tmp_path / "deep", *flags).stdout)["overall"]["images"] == 1


def test_a_12_bit_copy_of_real_photos_scores_as_its_8_bit_twin(assets, tiny, tmp_path):
    for path in sorted((assets / "data/pacs/photo").glob("*/*.jpg"))[::16]:
        grey = np.asarray(Image.open(path).convert("L"))
        for name, array in (("twin", grey), ("deep", deepen(grey, 12))):
            (folder := tmp_path / name / path.parent.name).mkdir(parents=True, exist_ok=True)
            (folder / f"{path.stem}.png").write_bytes(imagecodecs.png_encode(array))
    flags = "--model", assets / "models/pacs_photo", "--generic", tiny["generic"]
    flags += "--precision", "fp32", "--json", "-"
    both = run(
        "replay",
        tmp_path / "twin",
        tmp_path / "deep",
        "--bit-depth",
        12,
        "--method",
        "source",
        *flags,
    )
    domains = json.loads(both.stdout)["domains"]
    assert domains["deep"] == domains["twin"]
    assert domains["deep"]["accuracy"]["source"] > 70
    refused = run("replay", tmp_path / "deep", *flags)
    assert (refused.returncode, "--bit-depth 12" in refused.stderr) == (1, True)
