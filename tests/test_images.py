import struct
import zlib

import imagecodecs
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

from acclimate import ImageError
from acclimate.imaging import count_pixels, decode_image, identify_image
from tests.helpers import distance, picture, png_claiming, saved, with_chunk

TURN = Image.Transpose
STORED_FOR_ORIENTATION = {
    2: TURN.FLIP_LEFT_RIGHT,
    3: TURN.ROTATE_180,
    4: TURN.FLIP_TOP_BOTTOM,
    5: TURN.TRANSPOSE,
    6: TURN.ROTATE_90,
    7: TURN.TRANSVERSE,
    8: TURN.ROTATE_270,
}


@pytest.mark.parametrize(
    "format", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "TIFF", "JPEG2000", "PPM"]
)
def test_reads_each_format(format):
    assert distance(decode_image(saved(picture(), format)), picture()) < 8


@pytest.mark.parametrize("orientation", STORED_FOR_ORIENTATION)
def test_exif_orientation_is_undone(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = saved(picture().transpose(STORED_FOR_ORIENTATION[orientation]), exif=exif)
    assert distance(decode_image(stored), picture()) == 0


def test_sixteen_bit_grey_matches_its_twin():
    grey = picture().convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    assert distance(decode_image(saved(deep)), grey.convert("RGB")) == 0


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparent_pixels_are_white(mode):
    hidden = Image.new("RGBA", (8, 8), (200, 10, 10, 0)).convert(mode)
    assert decode_image(saved(hidden)).getcolors() == [(64, (255, 255, 255))]


def test_cmyk_red_stays_red():
    red = Image.new("RGB", (16, 16), "red")
    assert distance(decode_image(saved(red.convert("CMYK"), "JPEG")), red) < 3


def test_mpo_gives_its_first_frame():
    stored = saved(picture(1), "MPO", save_all=True, append_images=[picture(2)])
    assert distance(decode_image(stored), picture(1)) < 8


def test_a_large_jpeg_is_decoded_at_reduced_scale():
    stored = saved(picture(size=(2000, 1600)), "JPEG")
    assert decode_image(stored, min_side=400).size == (500, 400)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (b"", "empty"),
        (b"<html>502 Bad Gateway</html>", "not a JPEG"),
        (saved(picture(), "PCX"), "not a JPEG"),
        (bytes(128) + b"DICM" + bytes(200), "a DICOM file"),
        (saved(picture(), "JPEG").replace(b"\xff\xc0\0\x11\x08", b"\xff\xc1\0\x11\x0c"), "12-bit"),
        (saved(picture(), "PPM")[:-10], "cannot be read"),
        (saved(picture(size=(400, 400)), "JPEG")[:-2000], "truncated"),
        (png_claiming(9_000), "80,000,000 pixels"),
        (png_claiming(100_000), "80,000,000 pixels"),
        ("no/such/file.jpg", "No such file"),
        (np.zeros((8, 8, 3), np.float32), "uint8"),
        (np.zeros((3, 8, 8), np.uint8), "shape"),
        (saved(picture().convert("F"), "TIFF"), "32-bit"),
        (42, "not int"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_its_cause(bad, cause):
    with pytest.raises(ImageError, match=cause):
        decode_image(bad)


def test_id_follows_the_pixels(tmp_path):
    picture().save(tmp_path / "a.bmp")
    forms = [picture(), np.asarray(picture()), saved(picture()), tmp_path / "a.bmp"]
    ids = {identify_image(decode_image(form)) for form in forms}
    assert len(ids) == 1
    assert identify_image(picture(1)) not in ids


def test_a_batch_of_mixed_kinds_gets_the_answers_of_plain_pictures(adapter):
    grey = picture().convert("L")
    kinds = [(picture().convert("CMYK"), "JPEG"), (grey, "JPEG"), (picture(), "HEIF")]
    found = adapter.predict([saved(*kind, quality=95) for kind in kinds])
    plain = adapter.predict([picture(), grey.convert("RGB"), picture()])
    confidences = [[each.source.confidence for each in batch] for batch in (found, plain)]
    assert confidences[0] == pytest.approx(confidences[1], abs=2e-3)


@pytest.mark.parametrize("format", ["JPEG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_orientation_is_undone_once_in_every_format(format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    stored = saved(picture().transpose(TURN.ROTATE_90), format, exif=exif.tobytes())
    assert distance(decode_image(stored), picture()) < 8


def test_a_mistyped_exif_tag_does_not_stop_a_picture_from_being_turned():
    # The orientation, and then a resolution that is text.
    tags = struct.pack("<HHIHH", 274, 3, 1, 6, 0) + struct.pack("<HHI4s", 282, 2, 4, b"abc")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    stored = saved(picture().transpose(TURN.ROTATE_90), "JPEG", exif=exif)
    assert distance(decode_image(stored), picture()) < 8


@pytest.mark.parametrize("format", ["PNG", "WEBP", "JPEG"])
@pytest.mark.parametrize("junk", [b"Exif\0\0not a TIFF header", b"Exif\0\0II*\0\xff\xff\xff\0"])
@pytest.mark.filterwarnings("ignore:.*EXIF")
def test_a_junk_exif_block_is_ignored(format, junk):
    assert distance(decode_image(saved(picture(), format, exif=junk)), picture()) < 8


def test_a_png_with_a_wrong_checksum_on_its_exif_is_read():
    stored = with_chunk(saved(picture()), b"eXIf", b"before").replace(b"before", b"after!")
    assert distance(decode_image(stored), picture()) == 0


@pytest.mark.parametrize("at_end", [False, True])
def test_a_png_with_megabytes_of_xmp_is_read(at_end):
    xmp = b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(b"<history/>" * 500_000)
    stored = with_chunk(saved(picture()), b"iTXt", xmp, at_end=at_end)
    assert distance(decode_image(stored), picture()) == 0


@pytest.mark.parametrize("size", [(12_000, 9_000), (16_320, 12_240)])
def test_a_phones_largest_jpeg_is_read(size):
    grey = picture().convert("L")
    stored = saved(grey.resize(size, Image.Resampling.NEAREST), "JPEG")
    decoded = decode_image(stored, min_side=512)
    assert decoded.size == (size[0] // 8, size[1] // 8)
    assert distance(decoded.resize(grey.size), grey.convert("RGB")) < 2
    assert (count_pixels(stored), Image.MAX_IMAGE_PIXELS) == (80_000_000, 89_478_485)


def test_a_jpeg_past_its_own_limit_is_refused_from_its_header():
    sides = struct.pack(">HH", 64, 96), struct.pack(">HH", 20_000, 20_000)
    with pytest.raises(ImageError, match="320,000,000 pixels"):
        decode_image(saved(picture(), "JPEG").replace(*sides), min_side=512)


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
D50, D65 = (0.3457, 0.3585, 1), (0.3127, 0.329, 1)
PROPHOTO = imagecodecs.cms_profile(
    "rgb",
    whitepoint=D50,
    gamma=1.8,
    primaries=(0.7347, 0.2653, 1, 0.1596, 0.8404, 1, 0.0366, 1e-4, 1),
)
LINEAR = imagecodecs.cms_profile(
    "rgb", whitepoint=D65, gamma=1, primaries=(0.64, 0.33, 1, 0.3, 0.6, 1, 0.15, 0.06, 1)
)
LINEAR_GREY = imagecodecs.cms_profile("gray", whitepoint=D50, gamma=1)


def in_colours_of(profile, image, dtype=np.uint8, space="rgb"):
    options = {"colorspace": "rgb", "outcolorspace": space, "outdtype": dtype}
    return imagecodecs.cms_transform(np.asarray(image), SRGB, profile, **options)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("profile", [PROPHOTO, LINEAR], ids=["prophoto", "linear"])
def test_an_icc_profile_is_converted_to_srgb(format, profile):
    (wide := Image.fromarray(in_colours_of(profile, picture()))).info["icc_profile"] = profile
    quality = {} if format == "TIFF" else {"quality": 98}
    decoded = decode_image(saved(wide, format, icc_profile=profile, **quality))
    assert distance(decoded, picture()) < 5 < 10 < distance(wide, picture())
    assert distance(decode_image(decoded), decoded) == 0


def test_a_profile_is_applied_to_grey_and_under_transparency():
    grey = picture().convert("L").convert("RGB")
    linear = Image.fromarray(in_colours_of(LINEAR_GREY, grey, space="gray"))
    assert distance(decode_image(saved(linear, icc_profile=LINEAR_GREY)), grey) < 1
    wide = Image.fromarray(in_colours_of(PROPHOTO, picture())).convert("RGBA")
    wide.putpixel((0, 0), (0, 0, 0, 0))
    decoded = decode_image(saved(wide, icc_profile=PROPHOTO))
    assert (distance(decoded, picture()) < 2, decoded.getpixel((0, 0))) == (True, (255, 255, 255))


def test_a_linear_16_bit_file_keeps_its_shadows():
    ramp = Image.linear_gradient("L").convert("RGB")
    stored = imagecodecs.png_encode(in_colours_of(LINEAR, ramp, np.uint16))
    decoded = decode_image(with_chunk(stored, b"iCCP", b"linear\0\0" + zlib.compress(LINEAR)))
    assert np.abs(np.asarray(decoded, int) - np.asarray(ramp)).max() <= 2


def write_press_profile(lightness_of_cyan):
    """The smallest CMYK profile: each ink is neutral, and cyan is as light as is asked."""
    corners = [
        (lightness_of_cyan if corner == 8 else 0 if corner else 255, 128, 128)
        for corner in range(16)
    ]
    table = b"mft1" + bytes(4) + bytes([4, 3, 2, 0]) + (np.eye(3) * 65536).astype(">i4").tobytes()
    table += bytes(range(256)) * 4 + np.uint8(corners).tobytes() + bytes(range(256)) * 3
    header = struct.pack(">I4xI", 144 + len(table), 0x02100000) + b"prtrCMYKLab " + SRGB[24:128]
    return header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_cmyk_takes_the_colours_of_its_profile(format):
    cyan = Image.new("CMYK", (16, 16), (255, 0, 0, 0))
    decoded = decode_image(saved(cyan, format, icc_profile=write_press_profile(128)))
    # A lightness of 50 is 119 in sRGB.
    assert distance(decoded, Image.new("RGB", (16, 16), (119, 119, 119))) < 3


@pytest.mark.parametrize("profile", [SRGB, b"junk", LINEAR_GREY], ids=["srgb", "junk", "misfit"])
def test_a_profile_with_nothing_to_convert_changes_no_pixel(profile):
    assert distance(decode_image(saved(picture(), icc_profile=profile)), picture()) == 0
