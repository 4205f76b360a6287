"""Models as their owners have them, each checked against the owner's own script."""

import pathlib
import warnings
from collections import OrderedDict

import numpy as np
import onnx
import pytest
import timm
import torch
from torch import nn
from torch.jit._trace import trace
from torchvision import models, transforms

import acclimate
from benchmarks.harness import load_model
from tests.helpers import CLASSES, picture, pictures
from tests.test_other_runtimes import export
from tests.toy import clustered

IMAGES = pictures(*range(6))
HALVES = {"size": 64, "mean": 0.5, "std": 0.5, "crop_pct": 1, "crop_mode": "squash"}
HALVES["interpolation"] = "bilinear"
SCRIPT = transforms.Compose(
    [transforms.Resize((64, 64)), transforms.ToTensor(), transforms.Normalize(0.5, 0.5)]
)
BATCH = torch.stack(list(map(SCRIPT, IMAGES)))


def small(channels=3, classes=3):
    torch.manual_seed(0)
    layers = nn.Conv2d(channels, 8, 9, 8), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Dropout()
    return nn.Sequential(*layers, nn.Linear(392, classes)).eval()


@pytest.fixture
def serve(tiny):
    def serve(model, **options):
        options = {"preprocessing": HALVES, "generic": tiny["generic"]} | options
        return acclimate.Adapter(model, precision="fp32", **options)

    return serve


@torch.no_grad()
def assert_same(adapter, expected):
    predictions = adapter.predict(IMAGES[:1]) + adapter.predict(IMAGES[1:])
    assert [each.source.class_index for each in predictions] == expected.argmax(1).tolist()
    confidences = [each.source.confidence for each in predictions]
    assert confidences == pytest.approx(expected.amax(1).tolist(), abs=1e-4)


def two_layers(width, *between):
    return nn.Sequential(nn.Dropout(), nn.Linear(width, 16), *between, nn.Linear(16, 3))


NAMED = OrderedDict(fc1=nn.Linear(512, 16), relu=nn.ReLU(), fc2=nn.Linear(16, 3))


@pytest.mark.parametrize(
    ("name", "place", "head"),
    [
        ("resnet18", "fc", two_layers(512, nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout())),
        ("resnet18", "fc", two_layers(512, nn.ReLU(), nn.BatchNorm1d(16))),
        ("torchvision:resnet18", "fc", nn.Sequential(NAMED)),
        ("efficientnet_b0", "classifier.1", nn.Linear(1280, 3)),
        ("mobilenet_v3_small", "classifier.3", two_layers(1024, nn.ReLU())),
        ("mobilenet_v3_small", "classifier", two_layers(576, nn.ReLU())),
        ("squeezenet1_1", "classifier.1", nn.Conv2d(512, 3, 1)),
    ],
)
@torch.no_grad()
def test_torchvision_architectures_with_heads_of_their_own(name, place, head, tmp_path):
    module = models.get_model(name.removeprefix("torchvision:"))
    module.set_submodule(place, head)
    # With its untrained statistics, a deep network gives every image the same output.
    for layer in module.modules():
        layer.momentum = 1.0
    module(BATCH)
    torch.save(module.eval().state_dict(), path := tmp_path / "w.pth")
    source = load_model(name, checkpoint=path, preprocessing=HALVES)
    torch.testing.assert_close(source.network(BATCH)[0], module(BATCH), atol=1e-4, rtol=0)


@torch.no_grad()
def test_a_stock_head_with_another_activation(tmp_path):
    (module := models.mobilenet_v3_small()).classifier[1] = nn.Tanh()
    torch.save(module.eval().state_dict(), path := tmp_path / "w.pth")
    options = {"checkpoint": path, "preprocessing": HALVES}
    assert "hardswish between" in load_model("mobilenet_v3_small", **options).weights
    source = load_model("mobilenet_v3_small", head_activation="tanh", **options)
    assert type(source.network.model.classifier[1]) is nn.Tanh


def test_a_torchvision_checkpoint_has_torchvisions_defaults(tmp_path):
    torch.save(models.squeezenet1_1().state_dict(), path := tmp_path / "w.pth")
    given = {"size": 64, "mean": 0.5, "std": 0.5}
    source = load_model("squeezenet1_1", checkpoint=path, preprocessing=given)
    assert source.preprocessing == acclimate.Preprocessing(**given)


@torch.no_grad()
def test_an_assumed_activation_is_named_and_can_be_changed(tmp_path):
    module = timm.create_model("test_resnet")
    module.fc = two_layers(module.num_features, nn.GELU())
    torch.save(module.eval().state_dict(), path := tmp_path / "w.pth")
    options = {"checkpoint": path, "preprocessing": HALVES}
    assert "relu between the head's layers" in load_model("test_resnet", **options).weights
    source = load_model("test_resnet", head_activation="gelu", **options)
    torch.testing.assert_close(source.network(BATCH)[0], module(BATCH))


class AttributeDict(dict):
    pass


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("has_own_head", [True, False])
@torch.no_grad()
def test_a_lightning_checkpoint_loads_and_its_code_does_not_run(has_own_head, tmp_path):
    backbone = timm.create_model("test_resnet", num_classes=3 * has_own_head).eval()
    task = nn.ModuleDict({"my_net": backbone, "loss": nn.CrossEntropyLoss(torch.ones(3))})
    task["last"] = nn.Identity() if has_own_head else nn.Linear(backbone.num_features, 3)
    task.register_buffer("seen", torch.zeros(3, 3))
    settings = AttributeDict(
        rate=np.float64(0.1), data=pathlib.Path("x"), call=Touches(tmp_path / "x")
    )
    saved = {"state_dict": task.state_dict(), "hyper_parameters": settings, "best": np.ones(2)}
    torch.save(saved, path := tmp_path / "last.ckpt")
    source = load_model("test_resnet", checkpoint=path, preprocessing=HALVES)
    torch.testing.assert_close(source.network(BATCH)[0], task["last"](backbone(BATCH)))
    assert "without seen; loss.weight" in source.weights
    assert not (tmp_path / "x").exists()


def test_a_whole_pickled_model_is_refused(tmp_path):
    torch.save(small(), path := tmp_path / "model.pt")
    with pytest.raises(acclimate.ModelError, match=r"never run.*state_dict"):
        load_model("resnet18", checkpoint=path)


@pytest.mark.parametrize("kind", ["script", "fixed batch", "any batch", "function", "imported"])
@torch.no_grad()
def test_programs_and_callables(kind, serve, tmp_path, monkeypatch):
    module, model = small(), tmp_path / ("model.pt" if kind == "script" else "model.pt2")
    with warnings.catch_warnings(action="ignore"):
        if kind == "script":
            trace(module, BATCH).save(model)
        elif kind.endswith("batch"):
            shapes = [{0: torch.export.Dim.AUTO}] if kind == "any batch" else None
            torch.export.save(
                torch.export.export(module, (BATCH[:4],), dynamic_shapes=shapes), model
            )
    if kind == "function":
        model = lambda images: module(images).squeeze().numpy()  # noqa: E731
    if kind == "imported":
        (tmp_path / "my_code.py").write_text(
            "from tests.test_own_models import small\nnet = small()"
        )
        monkeypatch.chdir(tmp_path)
        model = "my_code:net"
    assert_same(serve(model), module(BATCH).softmax(1))


def test_a_program_in_training_mode_is_refused(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        torch.export.save(torch.export.export(small().train(), (BATCH,)), tmp_path / "m.pt2")
    with pytest.raises(acclimate.ModelError, match="training mode"):
        load_model(tmp_path / "m.pt2", preprocessing=HALVES)


@pytest.mark.parametrize("last", [nn.Identity(), nn.Sigmoid(), nn.Flatten(0)])
@torch.no_grad()
def test_one_output_is_two_classes(last, serve):
    module = small(classes=1)
    adapter = serve(nn.Sequential(module, last), labels=["ok", "defect"], step_images=4)
    defect = module(BATCH).sigmoid()
    assert_same(adapter, torch.cat([1 - defect, defect], 1))
    adapter.configure("learning", learner="pstarc")
    adapter.predict(IMAGES, stream="learning")
    assert adapter.describe("learning").steps


@torch.no_grad()
def test_one_input_channel(serve, tmp_path):
    (module := models.resnet18(num_classes=3)).conv1 = nn.Conv2d(1, 64, 7, 2, 3, bias=False)
    torch.save(module.eval().state_dict(), path := tmp_path / "w.pth")
    grey = torch.stack([SCRIPT(image.convert("L")) for image in IMAGES])
    assert_same(serve("resnet18", checkpoint=path), module(grey).softmax(1))


@torch.no_grad()
def test_bgr_and_opencvs_resize():
    import cv2

    image, mean = picture(size=(400, 300)).effect_spread(30), np.array([0.4, 0.45, 0.5])
    bgr = cv2.resize(np.asarray(image)[..., ::-1], (64, 64))
    own = HALVES | {"mean": mean, "channel_order": "bgr", "interpolation": "opencv"}
    preprocessing = load_model(small(), preprocessing=own).preprocessing
    found = preprocessing.normaliser()(preprocessing.crop(image)).permute(1, 2, 0)
    assert np.abs(found.numpy() - (bgr / 255 - mean) / 0.5).max() < 2.1 / 255


@torch.no_grad()
def test_an_ultralytics_file_brings_its_names_and_preprocessing(serve, tmp_path):
    export(module := nn.Sequential(small(), nn.Softmax(1)), BATCH[:1], path := tmp_path / "y.onnx")

    def describe(task):
        names = repr(dict(enumerate(CLASSES)))
        metadata = {"author": "Ultralytics", "task": task, "names": names, "imgsz": "[64, 64]"}
        onnx.helper.set_model_props(graph := onnx.load(path), metadata)
        onnx.save(graph, path)

    describe("classify")
    script = transforms.Compose(
        [transforms.Resize(64), transforms.CenterCrop(64), transforms.ToTensor()]
    )
    assert_same(
        adapter := serve(path, preprocessing=None), module(torch.stack([*map(script, IMAGES)]))
    )
    assert adapter.model().labels == CLASSES
    describe("detect")
    with pytest.raises(acclimate.ModelError, match="task detect"):
        load_model(path)


def test_a_model_near_chance_on_its_reference_is_refused(toy, tmp_path):
    for seed, image in enumerate(clustered(range(60))):
        (folder := tmp_path / CLASSES[seed % 3]).mkdir(exist_ok=True)
        image.save(folder / f"{seed}.png")
    options = toy | {"reference": tmp_path, "precision": "fp32"}
    assert acclimate.Adapter(**options).model().reference.accuracy > 0.5
    turned = options | {"labels": [*CLASSES[1:], CLASSES[0]]}
    with pytest.raises(acclimate.ModelError, match=r"chance is 33\.3%.*order of --labels"):
        acclimate.Adapter(**turned)
    assert acclimate.Adapter(**turned, check_reference=False).model().reference.accuracy < 0.4
