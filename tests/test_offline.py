"""`acclimate adapt`."""

import contextlib
import math
import shutil
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import load_file

from acclimate import ModelError, SettingError, retrain
from acclimate.offline import recipes, training
from acclimate.options import RECIPES, VOTING_METHODS, ModelOptions, Schedule
from tests.helpers import CLASSES, encoded, picture, run, saved


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    root = tmp_path_factory.mktemp("unlabelled")
    for seed in range(65):
        (root / f"camera é {seed % 2}").mkdir(exist_ok=True)
        picture(seed).save(root / f"camera é {seed % 2}" / f"{seed}.PNG")
    (root / ".DS_Store").write_bytes(b"\0")
    (root / "cut.jpg").write_bytes(saved(picture(), "JPEG")[:-300])
    return root


@pytest.fixture(scope="module")
def adapt(tiny):
    def adapt(folder, out, **schedule):
        options = ModelOptions(**tiny, device="cpu", precision="fp32")
        retrain(folder, out, options, Schedule(**{"epochs": 2} | schedule), print)
        return load_file(out / "model.safetensors")

    return adapt


def test_the_command_writes_a_folder_that_timm_loads_and_never_overwrites_it(
    images, tiny, tiny_flags, tmp_path
):
    arguments = ["adapt", images, "--out", tmp_path / "new", "--epochs", 1, *tiny_flags]
    result = run(*arguments)
    assert "Adapted on 65 images" in result.stdout
    assert f"Skipped {images / 'cut.jpg'}" in result.stderr
    assert "Training: 100%" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["new"]
    old, new = (
        timm.create_model(f"local-dir:{path}", pretrained=True)
        for path in (tiny["model"], tmp_path / "new")
    )
    assert new.pretrained_cfg["label_names"] == CLASSES
    assert not new.fc.weight.equal(old.fc.weight)
    assert "never overwritten" in run(*arguments).stderr


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_resumed_run_ends_where_an_unbroken_one_does(
    images, adapt, tmp_path, recipe, monkeypatch
):
    votes, vote = [], training.vote

    def vote_until_interrupted(*arguments):
        votes.append(vote(*arguments))
        if len(votes) == 2:
            raise KeyboardInterrupt
        return votes[-1]

    expected = adapt(images, tmp_path / "whole", recipe=recipe)
    monkeypatch.setattr(training, "vote", vote_until_interrupted)
    with contextlib.suppress(KeyboardInterrupt):
        adapt(images, tmp_path / "resumed", recipe=recipe)
    with pytest.raises(SettingError, match="repeat that run's command"):
        adapt(images, tmp_path / "resumed", recipe=recipe, seed=1)
    torch.testing.assert_close(adapt(images, tmp_path / "resumed", recipe=recipe), expected)
    assert len(votes) == 3


def test_names_of_files_and_folders_have_no_say(images, adapt, tmp_path):
    for number, path in enumerate(sorted(images.glob("*/*"), key=lambda path: path.name[::-1])):
        (folder := tmp_path / "sorted" / CLASSES[number % 3]).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder / f"{number}.png")
    results = [
        adapt(each, tmp_path / f"{each.name}.out", epochs=1) for each in (images, folder.parent)
    ]
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)


def test_too_few_distinct_images_are_refused_and_nothing_is_left(adapt, tmp_path):
    for number in range(70):
        picture(number % 3).save(tmp_path / f"{number}.png")
    with pytest.raises(SettingError, match="has 3 distinct"):
        adapt(tmp_path, Path(tmp_path, "out"))
    assert not list(tmp_path.glob("out*"))


def test_a_run_that_diverges_writes_no_model(images, adapt, tmp_path):
    with pytest.raises(ModelError, match="no longer finite"):
        adapt(images, tmp_path / "out", epochs=1, learning_rate=1e30)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("method", VOTING_METHODS)
def test_a_vote_over_the_whole_set_beats_the_source(method):
    images, truth = encoded(600), torch.arange(600) % 5
    right = (training.vote(images, method).argmax(1) == truth).sum()
    assert right > 1.1 * (images.logits.argmax(1) == truth).sum()


def test_the_guided_losses_are_their_equations():
    logits, votes = torch.tensor([[0.2, 0.8], [0.6, 0.4]]).log(), torch.tensor([[0, 1], [0.5, 0.5]])
    assert recipes.negative_learning(logits, votes, torch.Generator()) == pytest.approx(
        -(math.log(0.8) + math.exp(-1) * math.log(0.6)) / 2
    )
    history = torch.tensor([[0, 1, -1], [2, 1, -1], [1, 0, -1]])
    excluded = recipes.shared_a_label(history[:1], history[1:])
    assert excluded.tolist() == [[True, False]]
    query, key = torch.tensor([[1.0, 0]]), torch.tensor([[0.6, 0.8]])
    negatives = torch.tensor([[1.0, 0], [0.8, 0.6]])
    assert recipes.contrast(query, key, negatives, excluded) == pytest.approx(
        math.log(1 + math.exp(0.2 / 0.07))
    )
