"""Which weights of a checkpoint are served, and with what preprocessing."""

import json
import pickle
import re
from argparse import Namespace

import pytest
import timm
import torch
from safetensors.torch import save_file
from torchvision import transforms

import acclimate
from acclimate import ModelError, Preprocessing
from benchmarks.harness import load_model, serving
from tests.helpers import CLASSES, picture

TAGGED = "test_resnet.r160_in1k"
TIMM_ARGS = {
    "model": "test_resnet",
    **dict.fromkeys(["gp", "img_size", "input_size", "in_chans", "crop_pct", "mean", "std"]),
    "interpolation": "",
    "model_kwargs": {},
}


def create(seed=0, **options):
    torch.manual_seed(seed)
    return timm.create_model("test_resnet", num_classes=3, **options).eval()


PLAIN, EMA = create(0).state_dict(), create(1).state_dict()


def under(prefix, weights):
    return {f"{prefix}.{name}": each for name, each in weights.items()}


@pytest.fixture
def load(tmp_path):
    def load(saved, model=TAGGED, **options):
        torch.save(saved, tmp_path / "w.pth")
        return load_model(model, checkpoint=tmp_path / "w.pth", **options)

    return load


def holds(source, weights):
    return source.network.model.fc.weight.equal(weights["fc.weight"])


@pytest.mark.parametrize("filename", ["w.safetensors", "w.pth"])
def test_checkpoint_and_labels_file_match_the_folder(tiny, adapter, tmp_path, filename):
    weights = timm.create_model(f"local-dir:{tiny['model']}", pretrained=True).state_dict()
    (torch.save if filename.endswith("pth") else save_file)(weights, tmp_path / filename)
    (tmp_path / "labels.txt").write_bytes(("\r\n".join(CLASSES) + "\r\n\r\n").encode("utf-8-sig"))
    loaded = acclimate.Adapter(
        TAGGED,
        checkpoint=tmp_path / filename,
        labels=tmp_path / "labels.txt",
        generic=tiny["generic"],
        precision="fp32",
    )
    assert loaded.predict(picture()) == adapter.predict(picture())


@pytest.mark.parametrize(
    "saved",
    [
        {"epoch": 3, "model_state_dict": PLAIN},
        {"state_dict": under("net", PLAIN), "optimizer": {"state": {0: torch.ones(1)}}},
        {"model": under("module", PLAIN)},
        {"weights": PLAIN},
    ],
)
def test_a_training_loops_checkpoint_is_unwrapped(load, saved):
    torch.testing.assert_close(load(saved).network.model.state_dict(), PLAIN)


def test_a_tensor_that_belongs_to_no_layer_is_refused(load):
    with pytest.raises(ModelError, match=r"has no normalise\.mean"):
        load(under("net", PLAIN) | {"normalise.mean": torch.ones(3)})


AVERAGED = under("module", EMA) | {"n_averaged": torch.tensor(5)}


@pytest.mark.parametrize(
    ("saved", "plain", "ema", "default"),
    [
        ({"state_dict": PLAIN, "state_dict_ema": EMA}, "state_dict", "state_dict_ema", EMA),
        ({"model": PLAIN, "model_ema": AVERAGED}, "model", "model_ema", EMA),
        ({"model": PLAIN, "ema": {"module": EMA}}, "model", "ema.module", PLAIN),
        ({"model": PLAIN, "ema": EMA}, "model", "ema", PLAIN),
        (under("net", PLAIN) | under("ema.net", EMA), "net", "ema.net", None),
        ({"state_dict": PLAIN | under("ema", EMA)}, "state_dict", "state_dict.ema", PLAIN),
    ],
)
def test_of_two_sets_of_weights_the_user_is_told_and_can_choose(load, saved, plain, ema, default):
    for key, other, weights in ((plain, ema, PLAIN), (ema, plain, EMA)):
        source = load(saved, checkpoint_key=key)
        assert holds(source, weights)
        assert source.weights.endswith(f"--checkpoint-key can choose {other}")
        assert ("EMA copy" in source.weights) == (weights is EMA)
    with pytest.raises(ModelError, match="give --checkpoint-key as"):
        load(saved, checkpoint_key="best" if default else None)
    assert not default or holds(load(saved), default)


def test_the_args_of_timms_training_script_are_followed(load):
    given = {"img_size": 320, "mean": [0.5], "std": [0.25], "gp": "max", "crop_pct": 1.0}
    source = load({"state_dict": PLAIN, "args": Namespace(**TIMM_ARGS | given)}, "test_resnet")
    expected = Preprocessing(size=320, mean=0.5, std=0.25, crop_pct=1.0)
    assert (source.preprocessing, source.assumed) == (expected, [])
    images = torch.randn(1, 3, 64, 64)
    assert source.network(images)[0].equal(create(global_pool="max")(images))
    untouched = load({"state_dict": PLAIN, "args": TIMM_ARGS}, "test_resnet")
    assert untouched.preprocessing == load(PLAIN).preprocessing
    with pytest.raises(ModelError, match="says that it is a resnet18"):
        load({"state_dict": PLAIN, "arch": "resnet18"})


@pytest.mark.parametrize("args", [{}, {"lr": 0.1}, {"mean": [124], "std": [58], "img_size": 9}])
def test_preprocessing_is_never_guessed_and_the_refusal_can_be_pasted(load, args):
    with pytest.raises(ModelError, match=r"w\.pth does not state the size, mean, std") as refusal:
        load({"state_dict": PLAIN, "args": args}, "test_resnet")
    example = json.loads(re.search(r"'(\{.*\})'", str(refusal.value))[1])
    # It is what an earlier release assumed, so it also opens that release's stored streams.
    assert load(PLAIN, "test_resnet", preprocessing=example).fingerprint == load(PLAIN).fingerprint


@pytest.mark.parametrize(
    ("args", "crop_pct"),
    [({"input_size": 320}, 0.875), ({"val_crop_size": 320, "val_resize_size": 400}, 0.8)],
)
def test_the_size_in_another_scripts_args_is_kept(load, args, crop_pct):
    saved = {"model": PLAIN, "args": Namespace(**args)}
    with pytest.raises(ModelError, match="does not state the mean, std"):
        load(saved, "test_resnet")
    found = load(saved, "test_resnet", preprocessing="imagenet").preprocessing
    assert found == Preprocessing(size=320, crop_pct=crop_pct)


def test_imagenet_is_torchvisions_whole_recipe(load):
    ours = load(PLAIN, "test_resnet", preprocessing="imagenet").preprocessing
    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()]
    theirs = transforms.Compose([*steps, transforms.Normalize(ours.mean, ours.std)])
    assert ours.mean == (0.485, 0.456, 0.406)
    assert ours.normaliser()(ours.crop(picture())[None])[0].equal(theirs(picture()))


def test_the_start_and_the_model_route_show_what_is_served(tiny, tmp_path):
    torch.save({"state_dict": PLAIN, "state_dict_ema": EMA}, tmp_path / "last.pth")
    given = {"size": 96, "mean": 0.25, "std": 0.5, "crop_pct": 1}
    flags = "--model", "test_resnet", "--checkpoint", tmp_path / "last.pth", "--precision", "fp32"
    flags += "--generic", tiny["generic"], "--checkpoint-key", "state_dict"
    with serving(*flags, "--preprocessing", json.dumps(given)) as server:
        info = server.get("/model").json()
    assert (
        info["weights"] == "last.pth, under state_dict; --checkpoint-key can choose state_dict_ema"
    )
    assert (info["preprocessing"]["size"], info["preprocessing"]["mean"]) == ([96, 96], [0.25] * 3)
    assert info["assumed_preprocessing"] == ["crop_mode", "interpolation"]
    assert (info["outputs"], info["engines"][0]) == ("logits", "fp32 (PyTorch)")
    shown = info["weights"], json.dumps(info["preprocessing"]), "crop_mode, interpolation"
    assert all(each in server.banner for each in (*shown, "logits", "fp32 (PyTorch)"))


def test_a_checkpoint_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    (tmp_path / "w.pth").write_bytes(pickle.dumps(Payload(), protocol=2))
    with pytest.raises(ModelError, match="plain state dict"):
        load_model("test_resnet", checkpoint=tmp_path / "w.pth")
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_of_another_architecture_is_refused(load):
    with pytest.raises(ModelError, match="do not fit resnet18"):
        load(PLAIN, "resnet18")
    with pytest.raises(ModelError, match=r"has bn1\.bias in the shape \[\d+\], not \[1\]"):
        load(PLAIN | {"bn1.bias": torch.ones(1)})
