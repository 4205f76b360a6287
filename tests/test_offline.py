"""`acclimate adapt`."""

import contextlib
import math
import re
import shutil
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import onnxruntime
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

import acclimate
from acclimate import ModelError, SettingError, retrain
from acclimate.offline import recipes, training
from acclimate.options import RECIPES, VOTING_METHODS, ModelOptions, Schedule
from benchmarks.harness import keep_streams, load_model
from tests.helpers import CLASSES, encoded, picture, run, saved
from tests.test_checkpoints import EMA, PLAIN, TAGGED, under
from tests.test_other_runtimes import transformers_folder  # noqa: F401
from tests.test_own_models import HALVES, small
from tests.toy import clustered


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


def retrain_briefly(images, out, tiny, onnx=False, **options):
    options = ModelOptions(**options, generic=tiny["generic"], device="cpu", precision="fp32")
    retrain(images, out, options, Schedule(epochs=1), print, onnx=onnx)


@pytest.mark.parametrize("name", ["w.ckpt", "w.safetensors"])
def test_a_checkpoint_is_written_back_with_only_the_served_weights_changed(
    images, tiny, tmp_path, name
):
    weights, path = under("net", PLAIN) | under("ema", EMA), tmp_path / name
    if name.endswith("safetensors"):
        save_file(weights, path)
    else:
        torch.save({"state_dict": weights, "hyper_parameters": Namespace(rate=0.1)}, path)
    original, key = path.read_bytes(), "net" if name.endswith("safetensors") else "state_dict.net"
    retrain_briefly(
        images, tmp_path / "out", tiny, model=TAGGED, checkpoint=path, checkpoint_key=key
    )
    written = torch.load(tmp_path / "out" / f"adapted-{name}", weights_only=False)
    trained = load_file(tmp_path / "out/model.safetensors")
    assert not trained["fc.weight"].equal(PLAIN["fc.weight"])
    expected = under("net", trained) | under("ema", EMA)
    torch.testing.assert_close(written.get("state_dict", written), expected)
    assert name.endswith("safetensors") or written["hyper_parameters"] == Namespace(rate=0.1)
    assert path.read_bytes() == original


@torch.no_grad()
def test_a_module_is_written_as_a_state_dict_and_as_onnx_that_agree(images, tiny, tmp_path):
    retrain_briefly(images, tmp_path / "out", tiny, True, model=small(), preprocessing=HALVES)
    (trained := small()).load_state_dict(torch.load(tmp_path / "out/adapted.pt"))
    inputs = torch.randn(5, 3, 64, 64)
    session = onnxruntime.InferenceSession(tmp_path / "out/model.onnx")
    (scores,) = session.run(None, {"images": inputs.numpy()})
    torch.testing.assert_close(torch.from_numpy(scores), trained(inputs), atol=1e-3, rtol=1e-3)
    assert not trained(inputs).allclose(small()(inputs), atol=0.01)


def test_a_transformers_model_is_written_as_one(images, tiny, transformers_folder):  # noqa: F811
    retrain_briefly(
        images, out := transformers_folder / "out", tiny, True, model=transformers_folder
    )
    old, new, exported = map(load_model, (transformers_folder, out, out / "model.onnx"))
    assert new.origin == "transformers"
    assert new.fingerprint != old.fingerprint
    assert {(tuple(m.labels.names), m.preprocessing) for m in (old, new, exported)} == {
        (tuple(CLASSES), old.preprocessing)
    }


def test_a_stores_labels_are_learned_and_what_that_costs_on_the_reference_is_told(toy, tmp_path):
    """The labels swap two classes, which neither the model nor the reference would."""
    for seed, image in enumerate(clustered(range(102))):
        folder = tmp_path / ("new" if seed < 72 else f"reference/{CLASSES[seed % 3]}")
        folder.mkdir(parents=True, exist_ok=True)
        image.save(folder / f"{seed}.png")
    adapter = acclimate.Adapter(**toy, precision="fp32")
    with keep_streams(adapter, str(tmp_path / "store")):
        answers = adapter.predict([tmp_path / f"new/{n}.png" for n in range(72)], stream="door")
        labels = {each.id: CLASSES[-seed % 3] for seed, each in enumerate(answers)}
        adapter.feedback(labels | {answers[0].id: "unknown"}, stream="door")
    arguments = ["adapt", tmp_path / "new", "--out", tmp_path / "out", "--precision", "fp32"]
    arguments += ["--model", toy["model"], "--generic", toy["generic"]]
    arguments += ["--labels-from", tmp_path / "store", "--reference", tmp_path / "reference"]
    assert "Of streams named 'default'" in run(*arguments).stderr
    result = run(*arguments, "--stream", "door", "--learning-rate", 0.02)
    assert "Adapted on 71 images" in result.stdout
    assert "Of 72 labels, 71 give the class" in result.stderr
    before, after = re.search(r"was (\S+)% and is now (\S+)%", result.stderr).groups()
    assert float(after) < float(before) - 20
    assert f"{CLASSES[1]!r} fell from" in result.stderr


def test_the_vote_hears_the_renormalised_model():
    images, truth = encoded(600), torch.arange(600) % 5
    blind = replace(images, logits=0.01 * images.logits.roll(1, 0) + torch.eye(5)[0])
    votes = training.vote(blind, "consensus", renormalised=images.logits + 6 * torch.eye(5)[truth])
    assert (votes.argmax(1) == truth).float().mean() > 0.9
    assert (training.vote(blind, "consensus").argmax(1) == truth).float().mean() < 0.5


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
