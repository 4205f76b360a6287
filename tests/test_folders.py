"""Every file of a folder is read, or named."""

import json
import os

import pytest

from tests.helpers import picture, run

ADDED = {"a.jp2": "JPEG2000", "b.ppm": "PPM", "frame0001": "JPEG", "c.dat": "TIFF", "d.1": "BMP"}
OTHERS = ["README", "dog/notes.txt", "dog/scan.dcm", "dog/pipe", "dog/up"]


@pytest.fixture
def folder(labelled_folder):
    for seed, (name, format) in enumerate(ADDED.items(), 100):
        picture(seed).save(labelled_folder / "dog" / name, format)
    (labelled_folder / "README").write_text("BMW parts, from the night shift")
    (labelled_folder / "dog/notes.txt").write_text("P1 was blurred")
    (labelled_folder / "dog/scan.dcm").write_bytes(bytes(128) + b"DICM")
    os.mkfifo(labelled_folder / "dog/pipe")
    (labelled_folder / "dog/up").symlink_to(labelled_folder)
    return labelled_folder


def test_replay_reads_images_by_content_and_names_the_rest(folder, server):
    result = run("replay", folder, "--url", server.base_url, "--json", "-")
    report = json.loads(result.stdout)
    assert report["overall"]["images"] == 12 + len(ADDED)
    assert set(report["skipped"]) == {str(folder / name) for name in OTHERS}
    assert "skipped     5" in result.stderr
    assert "scan.dcm: a DICOM file" in result.stderr


def test_predict_reads_images_by_content_and_names_the_rest(folder, server):
    result = run("predict", folder, "--url", server.base_url, "--json", "--stream", "folders")
    assert (result.returncode, len(result.stdout.splitlines())) == (0, 12 + len(ADDED))
    assert all(f"Skipped {folder / name}: " in result.stderr for name in OTHERS)
    assert "Skipped 5 in all" in result.stderr
