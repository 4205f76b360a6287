import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image

from acclimate import ImageError
from acclimate.images import decode_image, identify_image
from tests.helpers import picture, png_claiming, saved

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


def distance(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second, float)).mean()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "TIFF"])
def test_reads_each_format(format):
    pillow_heif.register_heif_opener()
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
        (saved(picture(), "PPM"), "not a JPEG"),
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
    pillow_heif.register_heif_opener()
    grey = picture().convert("L")
    kinds = [(picture().convert("CMYK"), "JPEG"), (grey, "JPEG"), (picture(), "HEIF")]
    found = adapter.predict([saved(*kind, quality=95) for kind in kinds])
    plain = adapter.predict([picture(), grey.convert("RGB"), picture()])
    confidences = [[each.source.confidence for each in batch] for batch in (found, plain)]
    assert confidences[0] == pytest.approx(confidences[1], abs=2e-3)


@pytest.mark.parametrize("format", ["JPEG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_orientation_is_undone_once_in_every_format(format):
    pillow_heif.register_heif_opener()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    stored = saved(picture().transpose(TURN.ROTATE_90), format, exif=exif.tobytes())
    assert distance(decode_image(stored), picture()) < 8
