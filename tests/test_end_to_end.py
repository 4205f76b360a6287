"""Real models on real images, through HTTP, on default settings."""

import json

import pytest

from benchmarks.harness import serving
from tests.helpers import run


@pytest.mark.parametrize(
    ("model", "images", "corruption", "gain"),
    [(None, "imagenet20/val", "noise", 10), ("pacs_photo", "pacs/art_painting", "none", 20)],
)
def test_a_server_lifts_accuracy_on_a_shifted_stream(assets, model, images, corruption, gain):
    with serving(*(["--model", assets / "models" / model] if model else [])) as client:
        arguments = [
            "--url",
            client.base_url,
            "--corrupt",
            corruption,
            "--limit",
            448,
            "--json",
            "-",
        ]
        report = json.loads(
            run("replay", assets / "data" / images, "--orders", 1, *arguments).stdout
        )
    accuracy = report["overall"]["class_mean_accuracy"]
    assert report["errors"] == {}
    assert accuracy["source"] == pytest.approx(55.5, abs=6)
    assert accuracy["adapted"] >= accuracy["source"] + gain


def replay_alone(images, model, *arguments):
    flags = ["--model", model, "--method", "source", "--json", "-", *arguments]
    return json.loads(run("replay", images, "--orders", 1, *flags).stdout)["overall"][
        "class_mean_accuracy"
    ]


def test_guarded_pstarc_lifts_the_model_itself(assets):
    images, model = assets / "data/pacs/cartoon", assets / "models/pacs_photo"
    # Smaller steps than the default learn as much from half the stream.
    accuracy = replay_alone(
        images, model, "--learner", "pstarc", "--step-images", 16, "--limit", 512
    )
    assert accuracy["adapted"] >= accuracy["source"] + 15


def test_retraining_lifts_the_model_on_images_that_it_has_not_seen(assets, tiny, tmp_path):
    paths = sorted((assets / "data/pacs/cartoon").glob("*/*.jpg"))
    for number, path in enumerate(paths):
        folder = tmp_path / (f"unseen/{path.parent.name}" if number % 4 else "seen")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.jpg").symlink_to(path)
    model = assets / "models/pacs_photo"
    run("adapt", tmp_path / "seen", "--model", model, "--out", tmp_path / "new", "--epochs", 3)
    before, after = (
        replay_alone(tmp_path / "unseen", each, "--limit", 256, "--generic", tiny["generic"])
        for each in (model, tmp_path / "new")
    )
    assert after["source"] >= before["source"] + 20
