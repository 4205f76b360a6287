"""The contract of every engine, the choice among them, and the device's way of cropping."""

import logging
import pkgutil
import subprocess
import sys
from importlib.metadata import version

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

import acclimate
from acclimate.classifiers.loading import load_generic
from acclimate.engines import cache, choice, graphs
from acclimate.engines.eager import EagerEngine
from acclimate.engines.int8_convolutions import quantise_convolutions
from acclimate.engines.watched import WatchedEngine
from acclimate.imaging import decode_image
from acclimate.imaging.device_crops import Canvas
from acclimate.imaging.synthetic import draw_check_crops
from benchmarks.harness import load_model, wait_until
from tests.helpers import DEVICES, needs_cuda, picture, pictures
from tests.toy import clustered

CPU = torch.device("cpu")
ALL_ENGINES = [
    pytest.param(device, *offer, marks=[needs_cuda] if device == "cuda" else [])
    for device, offers in choice.ENGINES.items()
    for offer in offers
]


@pytest.mark.parametrize(("device", "precision", "path"), ALL_ENGINES)
def test_an_engine_agrees_with_fp32_and_no_image_depends_on_its_batch(device, precision, path):
    device = torch.device(device)
    if precision == "bf16" and not choice.has_bf16(device):
        pytest.skip("no bf16 here")
    torch.manual_seed(0)
    # A GPU machine may have no way to download weights.
    model = load_model(timm.create_model("resnet18", pretrained=device.type == "cpu"))
    crops, engine = draw_check_crops(model.preprocessing)[:11], pkgutil.resolve_name(path)
    engine = engine(model, device, precision)
    outputs, references = engine.run(crops), EagerEngine(model, device, "fp32").run(crops)
    for output, reference, alone in zip(outputs, references, engine.run(crops[4:5]), strict=True):
        assert output.dtype == torch.float32
        assert choice.measure_agreement(output, reference) > (0.9 if precision == "int8" else 0.99)
        rounding = 0 if engine.runtime == "OpenVINO" else 0.02 * float(alone.abs().max())
        torch.testing.assert_close(alone[0], output[4], atol=rounding, rtol=0)


@pytest.mark.parametrize("name", ["mobilenetv3_large_100.ra_in1k", "efficientnet_b0.ra_in1k"])
def test_auto_turns_down_int8_for_a_model_that_it_spoils(name, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "acclimate")
    model = load_model(name)
    first = choice.choose_engine(model, CPU, "auto")
    assert first.precision != "int8"
    assert "int8-VinoEngine agrees 0." in caplog.text

    # The second start neither converts nor measures.
    monkeypatch.setattr("acclimate.engines.vino._convert", None)
    monkeypatch.setattr(choice, "measure_agreement", None)
    assert str(choice.choose_engine(model, CPU, "auto")) == str(first)


@pytest.fixture
def cached(tiny, tmp_path, monkeypatch):
    """A model, and the folder in which its engine has been cached."""
    monkeypatch.setenv("ACCLIMATE_CACHE", str(tmp_path))
    monkeypatch.setitem(choice.ENGINES, "cpu", choice.ENGINES["cpu"][-1:])
    choice.choose_engine(model := load_model(tiny["model"]), CPU, "auto")
    return model, tmp_path


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("graph.bin", lambda data: data[: len(data) // 2].ljust(len(data), b"\0")),
        ("graph.xml", lambda data: data.replace(b'"ReLU"', b'"Tanh"')),
        ("agreement", lambda data: b""),
    ],
)
def test_a_damaged_cache_is_noticed_and_made_again(cached, name, damage, caplog):
    (model, folder), crops = cached, draw_check_crops(cached[0].preprocessing)[:2]
    running = choice.choose_engine(model, CPU, "auto")
    (path,), expected = folder.rglob(name), running.run(crops)[0]
    path.write_bytes(damage(path.read_bytes()))
    assert running.run(crops)[0].equal(expected)
    for _ in range(2):
        assert choice.choose_engine(model, CPU, "auto").run(crops)[0].equal(expected)
    assert caplog.text.count("is damaged") == 1


@pytest.mark.parametrize("changed", ["openvino", "nncf", "timm", "hardware"])
def test_a_verdict_does_not_outlast_a_library_or_the_hardware(cached, changed, monkeypatch):
    monkeypatch.setattr(choice, "measure_agreement", lambda *outputs: 0.5)
    assert choice.choose_engine(cached[0], CPU, "auto").runtime == "OpenVINO"
    if changed == "hardware":
        features = {**torch.cpu.get_capabilities(), "a_new_instruction": True}
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    monkeypatch.setattr(cache, "version", lambda name: version(name) + "1" * (name == changed))
    assert choice.choose_engine(cached[0], CPU, "auto").runtime == "PyTorch"


def test_auto_keeps_int8_for_the_default_extractor():
    model = load_generic(acclimate.options.GENERIC)
    assert choice.choose_engine(model, CPU, "auto").precision == "int8"


def test_int8_calibrated_on_made_up_pictures_holds_on_real_ones(assets):
    model = load_model("resnet18.a1_in1k")
    paths = sorted((assets / "data/imagenet20/val").glob("*/*.jpg"))[::25]
    crops = torch.stack([model.preprocessing.crop(decode_image(path)) for path in paths])
    reference = EagerEngine(model, CPU, "fp32").run(crops)[0]
    engine = choice.choose_engine(model, CPU, "auto")
    assert engine.precision == "int8"
    assert choice.measure_agreement(engine.run(crops)[0], reference) > 0.995
    # Calibration runs BatchNorm in training mode, which must not reach the user's model.
    assert EagerEngine(model, CPU, "fp32").run(crops)[0].equal(reference)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.SiLU])
def test_convolutions_get_unsigned_inputs_only_after_a_relu(activation):
    torch.manual_seed(0)
    stem = nn.Conv2d(3, 8, 8, stride=8), nn.BatchNorm2d(8), activation()
    head = nn.Conv2d(8, 5, 3, padding="same", dilation=2), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model = load_model(nn.Sequential(*stem, *head), preprocessing=acclimate.Preprocessing(size=64))
    network = quantise_convolutions(model)
    assert (network is None) == (activation is nn.SiLU)
    if network:
        crops = draw_check_crops(model.preprocessing)
        outputs = choice.choose_engine(model, CPU, "int8").run(crops)[0]
        assert (
            choice.measure_agreement(outputs, EagerEngine(model, CPU, "fp32").run(crops)[0]) > 0.99
        )


def test_a_plain_module_is_converted():
    model = load_model(
        nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 3)),
        preprocessing="imagenet",
    )
    engine = choice.choose_engine(model, CPU, "auto")
    assert engine.runtime == "OpenVINO"
    assert engine.run(draw_check_crops(model.preprocessing)[:2])[1].shape == (2, 12)


class Branching(nn.Module):
    def forward(self, images):
        means = images.mean((2, 3))
        return means if images.max() > -1.5 else -means


def test_a_module_that_branches_on_pixels_is_not_traced():
    model = load_model(Branching(), preprocessing="imagenet")
    black = torch.zeros(1, 3, 224, 224, dtype=torch.uint8)
    assert (choice.choose_engine(model, CPU, "auto").run(black)[0] > 0).all()
    with pytest.raises(acclimate.SettingError, match="cannot run in int8"):
        choice.choose_engine(model, CPU, "int8")


def test_no_telemetry_is_loaded():
    program = (
        "import acclimate.engines.vino, nncf.telemetry as n, openvino.tools.ovc.convert_impl as o\n"
        "print(type(n.telemetry).__name__, o.tm.__name__)"
    )
    used = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert used[-2:] == ["MagicMock", "openvino.tools.ovc.telemetry_stub"]


class ReplayedOnTheCpu(graphs.GraphEngine):
    def record(self, crops):
        """Like a graph, it reads fixed inputs and writes over its outputs."""
        outputs = self.forward(crops)
        return lambda: [
            old.copy_(new) for old, new in zip(outputs, self.forward(crops), strict=True)
        ]


def test_buckets_pad_a_batch_and_earlier_outputs_survive_later_passes():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Flatten(), nn.Linear(48, 3))
    model = load_model(module, preprocessing=acclimate.Preprocessing(size=4))
    engine, crops = ReplayedOnTheCpu(model, CPU, "fp32"), torch.randint(256, (19, 3, 4, 4)).byte()
    torch.testing.assert_close(engine.run(crops), EagerEngine(model, CPU, "fp32").run(crops))


def grainy(size):
    """Fine detail, so that a shift of a fraction of a pixel shows."""
    noise = np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)
    return Image.blend(picture(size=size), Image.fromarray(noise), 0.3)


@pytest.mark.parametrize("device", DEVICES)
@given(
    sizes=st.lists(st.tuples(st.integers(20, 300), st.integers(20, 300)), min_size=1, max_size=3),
    crop_pct=st.sampled_from([0.875, 0.95, 1.0]),
    interpolation=st.sampled_from(["bilinear", "bicubic"]),
)
def test_the_device_crops_as_timm_does(device, sizes, crop_pct, interpolation):
    wanted = acclimate.Preprocessing(size=48, crop_pct=crop_pct, interpolation=interpolation)
    images = list(map(grainy, sizes))
    crops = Canvas(list(map(np.asarray, images)), torch.device(device)).crop(wanted).cpu()
    errors = (crops.float() - torch.stack(list(map(wanted.crop, images)))).abs()
    assert errors.mean() < 0.5
    assert errors.max() <= 8


@pytest.mark.parametrize("device", DEVICES)
def test_large_and_small_pictures_keep_their_places_in_a_batch(tiny, device):
    encoder = acclimate.Adapter(**tiny, device=device, precision="fp32").manager.encoder
    images = [picture(seed, (900, 700) if seed % 3 == 0 else (90, 70)) for seed in range(7)]
    batches = []
    for encoder.crops_on_device in (False, True):
        prepared = list(map(encoder.prepare, images))
        batches.append(encoder.encode(prepared))
    assert sum(image.pixels is not None for image in prepared) == 4
    torch.testing.assert_close(*(each.generic_features for each in batches), atol=2e-3, rtol=0)


class Hungry(nn.Module):
    def forward(self, images):
        if len(images) > 3:
            raise torch.OutOfMemoryError
        return images.mean((2, 3))


def test_running_out_of_memory_splits_the_batch(tiny):
    adapter = acclimate.Adapter(
        Hungry(),
        preprocessing="imagenet",
        generic=tiny["generic"],
        method="source",
        precision="fp32",
    )
    images = pictures(*range(11))
    assert adapter.predict(images) == [adapter.predict(image)[0] for image in images]


class Swappable(EagerEngine):
    """Stands for int8. While it `is_broken`, it swaps the classes round."""

    is_broken = False

    def forward(self, crops):
        logits, features = super().forward(crops)
        return [logits.roll(int(self.is_broken), 1), features]


def serve_and_check(engine, seeds):
    for image in clustered(seeds):
        engine.run(engine._model.preprocessing.crop(image)[None])
        engine._checker.submit(int).result()


@pytest.fixture
def watch(toy, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCLIMATE_CACHE", str(tmp_path))
    model = load_model(toy["model"])

    def start(*, is_proven, is_broken=False):
        fast, plain = Swappable(model, CPU, "int8"), EagerEngine(model, CPU, "fp32")
        fast.is_broken = is_broken
        return WatchedEngine(model, fast, None if is_proven else plain), fast

    return start


def test_real_images_can_admit_int8_and_a_restart_remembers(watch):
    engine, _ = watch(is_proven=False)
    serve_and_check(engine, range(63))
    assert engine.precision == "fp32"
    serve_and_check(engine, [63])
    assert engine.precision == watch(is_proven=False)[0].precision == "int8"


def test_int8_that_fails_its_trial_never_serves(watch):
    engine, _ = watch(is_proven=False, is_broken=True)
    serve_and_check(engine, range(70))
    assert engine.precision == "fp32"


def test_int8_that_goes_wrong_while_serving_steps_down(watch, caplog):
    engine, fast = watch(is_proven=False)
    serve_and_check(engine, range(64))
    crop = engine._model.preprocessing.crop(*clustered([1]))[None]
    right, fast.is_broken = engine.run(crop)[0], True
    assert not engine.run(crop)[0].allclose(right, atol=0.01)
    serve_and_check(engine, range(100))
    assert engine.run(crop)[0].allclose(right, atol=1e-4)
    assert "so it runs in fp32" in caplog.text
    assert watch(is_proven=False)[0].precision == "fp32"


def test_auto_gives_int8_a_trial_where_made_up_pictures_refuse_it(toy, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCLIMATE_CACHE", str(tmp_path))
    monkeypatch.setitem(choice.ENGINES, "cpu", [("int8", f"{__name__}:Swappable")])
    monkeypatch.setattr(choice, "measure_agreement", lambda *outputs: 0.5)
    adapter = acclimate.Adapter(**toy)
    assert adapter.model().precision == "fp32"
    adapter.predict(clustered(range(64)))
    wait_until(lambda: adapter.model().precision == "int8")
    assert adapter.model().shadow_engine == "fp32 (PyTorch)"
