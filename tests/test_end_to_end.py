"""Real models on real images, through HTTP, on default settings."""

import json

import pytest

from benchmarks.harness import serving
from tests.helpers import run


@pytest.mark.parametrize(
    ("model", "images", "corruption", "gain"),
    [(None, "imagenet20/val", "noise", 15), ("pacs_photo", "pacs/art_painting", "none", 25)],
)
def test_a_server_lifts_accuracy_on_a_shifted_stream(assets, model, images, corruption, gain):
    with serving(*(["--model", assets / "models" / model] if model else [])) as client:
        arguments = ["--url", client.base_url, "--corrupt", corruption, "--json", "-"]
        report = json.loads(run("replay", assets / "data" / images, *arguments).stdout)
    accuracy = report["overall"]["class_mean_accuracy"]
    assert report["errors"] == {}
    assert accuracy["source"] == pytest.approx(55.5, abs=3)
    assert accuracy["adapted"] >= accuracy["source"] + gain
