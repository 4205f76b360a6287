import json
import shutil

import pytest
import timm
import torch
from torch import nn

import acclimate
from acclimate import LabelError, ModelError, Preprocessing, SettingError
from acclimate.classifiers.labels import Labels
from acclimate.classifiers.loading import load_generic
from acclimate.classifiers.networks import Backbone
from benchmarks.harness import load_model
from tests.helpers import CLASSES, picture


@pytest.mark.parametrize(
    "name",
    [
        "resnet50.a1_in1k",
        "vit_small_patch16_224.augreg_in21k_ft_in1k",
        "convnext_base.fb_in22k_ft_in1k_384",
        "inception_v3.tv_in1k",
    ],
)
@pytest.mark.parametrize("size", [(500, 375), (50, 90)])
def test_preprocessing_equals_timms(name, size):
    config = timm.data.resolve_data_config(pretrained_cfg=timm.get_pretrained_cfg(name).to_dict())
    ours, image = Preprocessing.from_timm(config), picture(size=size)
    expected = timm.data.create_transform(**config)(image)
    assert torch.equal(ours.normaliser()(ours.crop(image)[None])[0], expected)


def test_a_sliver_is_cropped_before_it_is_scaled():
    # Scaled first, it would need 200 GB.
    assert Preprocessing().crop(picture(size=(1_000_000, 1))).shape == (3, 224, 224)


def test_imagenet_names_come_with_the_weights():
    labels = load_model("resnet18.a1_in1k").labels
    assert labels.names[162] == "beagle"
    assert [labels.index(name) for name in ("BEAGLE", "n02088364", "162", 162)] == [162] * 4
    assert labels.index("Tinca_tinca") == 0
    assert load_model("resnet18.a1_in1k", labels=labels.names).labels.index("n02088364") == 162
    with pytest.raises(LabelError, match=r"\[134, 517\]"):
        labels.index("crane")
    with pytest.raises(LabelError, match="did you mean 'beagle'"):
        labels.index("beagles")


def test_a_name_beats_an_index():
    labels = Labels(["1", "2", "crème"])
    assert (labels.index("1"), labels.index(1), labels.index("CRE\u0300ME")) == (0, 1, 2)


def test_dinov2_runs_at_224():
    model = load_generic("vit_small_patch14_dinov2.lvd142m")
    assert model.preprocessing.size == (224, 224)
    assert model.network(torch.zeros(1, 3, 224, 224))[0].shape == (1, 384)


@pytest.mark.parametrize("pool", ["token", "avg", "map"])
@torch.no_grad()
def test_an_extractor_gives_timms_features_however_it_pools(pool):
    model = timm.create_model("test_vit", num_classes=0, global_pool=pool, reg_tokens=2).eval()
    images = torch.randn(2, 3, 160, 160, generator=torch.Generator().manual_seed(0))
    expected = model(images)
    torch.testing.assert_close(Backbone(model)(images)[0], expected)


@pytest.mark.parametrize("ending", [[], [nn.Softmax(1)]])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 2e-2)])
def test_any_module_serves_and_is_left_unchanged(tiny, ending, precision, tolerance):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 4, 8, 8), nn.Flatten(), nn.BatchNorm1d(64), nn.Linear(64, 3)]
    module, preprocessing = nn.Sequential(*layers, *ending), Preprocessing(size=32, mean=[0.5] * 3)
    adapter = acclimate.Adapter(
        module,
        labels=CLASSES,
        preprocessing=preprocessing,
        generic=tiny["generic"],
        precision=precision,
    )
    (prediction,) = adapter.predict(picture())

    assert module.training
    assert all(p.dtype == torch.float32 and p.requires_grad for p in module.parameters())
    pixels = preprocessing.normaliser()(preprocessing.crop(picture())[None])
    expected = nn.Sequential(*layers).eval()(pixels).softmax(1)[0].tolist()
    assert prediction.source.confidence == pytest.approx(max(expected), abs=tolerance)
    batch = adapter.manager.encoder.encode([adapter.manager.encoder.prepare(picture())])
    assert batch.source_features.shape == (1, 64)


@pytest.mark.parametrize(
    ("model", "options", "advice"),
    [
        ("resnet5O", {}, "such as resnet50"),
        ("resnet18.nope", {}, "weight tags"),
        ("./some/folder", {}, "no model's folder"),
        (__file__, {}, "give it as the checkpoint"),
        ("resnet18", {"checkpoint": "missing.pth"}, "does not exist"),
        ("resnet18.a1_in1k", {"labels": ["a", "b"]}, "1000 classes but 2 labels"),
        ("resnet18.a1_in1k", {"labels": "missing.txt"}, "Cannot read the labels"),
        ("vit_small_patch14_dinov2.lvd142m", {}, "no classification head"),
        (nn.Linear(7, 3), {"preprocessing": "imagenet"}, "give the preprocessing"),
        (nn.Linear(7, 3), {}, "does not state the size, mean, std"),
        (
            nn.Linear(7, 3),
            {"preprocessing": {"mean": 0.5, "std": 0.5}},
            "does not state the size of",
        ),
    ],
)
def test_a_wrong_model_says_what_to_do(model, options, advice):
    with pytest.raises(ModelError, match=advice):
        load_model(model, **options)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"means": 0.5}, "use one of size, mean"),
        ({"mean": [1, 2]}, "or 3 of each"),
        ({"mean": [123.675, 116.28, 103.53]}, "mean has 123.675, .* scale of 0 to 1"),
        ({"std": 58.395}, "std has 58.395, .* scale of 0 to 1"),
        ({"mean": float("nan")}, "mean has nan, .* scale of 0 to 1"),
        ({"std": float("inf")}, "scale of 0 to 1"),
        ({"std": 0}, "above 0"),
        ({"mean": None}, "mean must be a number"),
        ({"crop_pct": 87.5}, "scale is 0 to 1"),
        ({"crop_pct": float("nan")}, "scale is 0 to 1"),
        ({"size": "big"}, "size must be a number"),
        ({"size": 32.5}, "whole pixels"),
        ({"size": [3, 224, 224]}, "height and width"),
        ({"interpolation": "cubic"}, "bicubic"),
    ],
)
def test_wrong_preprocessing_is_explained(fields, cause):
    with pytest.raises(SettingError, match=cause):
        Preprocessing().change(fields)


def test_preprocessing_takes_numbers_as_people_write_them():
    assert Preprocessing().change({"size": 224.0}) == Preprocessing(size=[224.0, 224])
    assert json.dumps(Preprocessing(size=224.0).size) == "[224, 224]"
    assert Preprocessing(mean=0, std=1 / 255).mean == (0, 0, 0)
    with pytest.raises(SettingError, match="0 to 255"):
        Preprocessing(mean=[123.675, 116.28, 103.53])


def test_a_timm_folders_config_is_checked_and_its_gaps_are_not_filled(tiny, tmp_path):
    path = shutil.copytree(tiny["model"], tmp_path / "model") / "config.json"
    config = json.loads(path.read_text())
    config["pretrained_cfg"]["mean"] = [123.675] * 3
    path.write_text(json.dumps(config))
    with pytest.raises(SettingError, match="0 to 255"):
        load_model(path.parent)
    del config["pretrained_cfg"]["mean"]
    path.write_text(json.dumps(config))
    with pytest.raises(ModelError, match="does not state the mean of"):
        load_model(path.parent)
