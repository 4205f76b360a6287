"""ONNX files and transformers models answer as their own runtimes do."""

import copy
import json
import shutil
import sys
import warnings

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn

import acclimate
from acclimate import ModelError, Preprocessing, SettingError
from acclimate.classifiers.onnx_models import onnx, onnxruntime
from acclimate_service import cli
from benchmarks.harness import load_model, serving
from tests.helpers import CLASSES, picture, pictures, run, saved

IMAGES = [picture(seed, (60 + 40 * seed, 300 - 30 * seed)) for seed in range(6)]


def export(module, example, path, *, dynamic=True, outputs=("scores",)):
    axes = {"pixels": {0: "batch"}} if dynamic else None
    with warnings.catch_warnings(action="ignore"):
        names = {"input_names": ["pixels"], "output_names": list(outputs)}
        torch.onnx.export(module.eval(), (example,), path, dynamic_axes=axes, dynamo=False, **names)
    return path


def source_scores(adapter, images=IMAGES):
    return [(each.source.class_index, each.source.confidence) for each in adapter.predict(images)]


def approximate(probabilities, tolerance=1e-4):
    confidences, classes = torch.as_tensor(probabilities).max(1)
    pairs = zip(classes.tolist(), confidences.tolist(), strict=True)
    return [(index, pytest.approx(confidence, abs=tolerance)) for index, confidence in pairs]


@pytest.fixture
def onnx_file(tiny, tmp_path):
    model = timm.create_model(f"local-dir:{tiny['model']}", pretrained=True)
    shutil.copy(f"{tiny['model']}/config.json", tmp_path)
    return export(model, torch.zeros(1, 3, 160, 160), tmp_path / "model.onnx")


def test_a_served_onnx_file_answers_as_onnx_runtime_does(onnx_file, tiny, adapter):
    preprocessing = adapter.manager.encoder.source.preprocessing
    pixels = preprocessing.normaliser()(torch.stack(list(map(preprocessing.crop, IMAGES))))
    (logits,) = onnxruntime.InferenceSession(onnx_file).run(None, {"pixels": pixels.numpy()})
    with serving("--model", onnx_file, "--generic", tiny["generic"], "--precision", "fp32") as http:
        form = [("images", ("a", saved(image))) for image in IMAGES]
        sources = [
            each["source"] for each in http.post("/predict", files=form).json()["predictions"]
        ]
        assert http.get("/model").json()["labels"] == CLASSES
        for setting, reason in (({"method": "knn"}, "features"), ({"learner": "tent"}, "Training")):
            refusal = http.put("/streams/default", json=setting)
            assert (refusal.status_code, reason in refusal.json()["detail"]) == (422, True)
    found = [(each["class_index"], each["confidence"]) for each in sources]
    assert found == approximate(torch.tensor(logits).softmax(1))


class ChannelsLastBytes(nn.Module):
    def forward(self, pixels):
        return pixels.permute(0, 3, 1, 2) / 255


@pytest.mark.parametrize("form", ["fixed batch", "softmax", "channels-last bytes"])
def test_other_forms_of_graph(form, tiny, tmp_path):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Conv2d(3, 5, 32))
    module, example = plain, torch.zeros(4, 3, 32, 32)
    given = {"mean": 0, "std": 1}
    if form == "softmax":
        module = nn.Sequential(plain, nn.Softmax(1))
    elif form == "channels-last bytes":
        module, given = nn.Sequential(ChannelsLastBytes(), plain), None
        example = example.permute(0, 2, 3, 1).byte()
    path = export(module, example, tmp_path / "m.ONNX", dynamic=form != "fixed batch")
    adapter = acclimate.Adapter(
        path, preprocessing=given, generic=tiny["generic"], precision="fp32"
    )
    crops = torch.stack(list(map(Preprocessing(size=32).crop, IMAGES)))
    assert source_scores(adapter) == approximate(plain(crops / 255).flatten(1).softmax(1))


def test_a_fixed_batch_is_filled_before_it_is_padded(tiny, tmp_path):
    path = export(
        nn.Conv2d(3, 5, 32), torch.zeros(4, 3, 32, 32), tmp_path / "m.onnx", dynamic=False
    )
    options = {"preprocessing": Preprocessing(size=32), "precision": "fp32"}
    adapter, passes = acclimate.Adapter(path, generic=tiny["generic"], **options), []
    adapter.manager.encoder.source.network.register_forward_pre_hook(
        lambda _, x: passes.append(len(*x))
    )
    adapter.predict(IMAGES)
    assert sorted(passes) == [2, 4]


def test_the_normalisation_of_a_bare_onnx_file_is_never_guessed(onnx_file, monkeypatch):
    onnx_file.with_name("config.json").unlink()
    with pytest.raises(ModelError, match="--preprocessing imagenet"):
        load_model(onnx_file, preprocessing={"mean": 0.5})
    monkeypatch.setenv("ACCLIMATE_PREPROCESSING", "imagenet")
    given = cli.read_environment().preprocessing
    assert load_model(onnx_file, preprocessing=given).preprocessing == Preprocessing(size=160)


def test_the_size_of_an_onnx_file_that_takes_any_is_never_guessed(tmp_path):
    module = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(3, 2, 1))
    graph = onnx.load(path := export(module, torch.zeros(1, 3, 8, 8), tmp_path / "m.onnx"))
    for side in graph.graph.input[0].type.tensor_type.shape.dim[2:]:
        side.dim_param = "side"
    onnx.save(graph, path)
    with pytest.raises(ModelError, match="does not state the size of"):
        load_model(path, preprocessing={"mean": 0.5, "std": 0.5})
    assert load_model(path, preprocessing="imagenet").preprocessing == Preprocessing()


def test_weights_beside_the_graph_are_in_its_fingerprint(onnx_file):
    onnx.save(onnx.load(onnx_file), onnx_file, save_as_external_data=True, location="weights")
    before, weights = load_model(onnx_file).fingerprint, onnx_file.with_name("weights")
    weights.write_bytes(bytes(4) + weights.read_bytes()[4:])
    assert load_model(onnx_file).fingerprint != before
    weights.unlink()
    with pytest.raises(ModelError, match="weights: No such file"):
        load_model(onnx_file)


class TwoOutputs(nn.Module):
    def forward(self, images):
        return images.mean((2, 3)), images.amax((2, 3))


def test_what_an_onnx_file_cannot_do_is_refused_with_the_reason(onnx_file, tiny, tmp_path):
    for options, reason in (
        ({"method": "lame"}, "only its outputs"),
        ({"learner": "bn"}, "Training"),
    ):
        with pytest.raises(SettingError, match=reason):
            acclimate.Adapter(onnx_file, generic=tiny["generic"], precision="fp32", **options)
    (tmp_path / "text.onnx").write_text("version https://git-lfs")
    export(TwoOutputs(), torch.zeros(1, 3, 8, 8), tmp_path / "two.onnx", outputs="ab")
    export(nn.Linear(4, 2), torch.zeros(1, 4), tmp_path / "flat.onnx")
    reasons = {"text": "ONNX model", "no": "No such file", "two": "a, b", "flat": "of images"}
    for name, reason in reasons.items():
        with pytest.raises(ModelError, match=reason):
            load_model(tmp_path / f"{name}.onnx")
    with pytest.raises(ModelError, match="give its file"):
        load_model(tmp_path)


def test_a_missing_extra_is_named(onnx_file, monkeypatch):
    monkeypatch.delitem(sys.modules, "acclimate.classifiers.onnx_models")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ModelError, match=r"pip install -e '\.\[onnx\]'"):
        load_model(onnx_file)


def test_preprocessing_on_the_command_line_must_be_json():
    assert "--preprocessing" in run("serve", "--preprocessing", "mean=1").stderr.splitlines()[-1]


@pytest.mark.parametrize("name", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_a_transformers_model_answers_as_its_pipeline_does(name, tiny, assets):
    import transformers

    paths = sorted((assets / "data/flickr1k/photos").glob("*/*.jpg"))[::84]
    images = [Image.fromarray(np.asarray(Image.open(path))) for path in paths]
    expected = transformers.pipeline("image-classification", name)(images, top_k=1)
    adapter = acclimate.Adapter(name, generic=tiny["generic"])
    assert [(each.source.label, each.source.confidence) for each in adapter.predict(paths)] == [
        (best["label"], pytest.approx(best["score"], abs=1e-3)) for (best,) in expected
    ]
    assert (
        adapter.manager.encoder.source.labels.index("n02088364")
        == adapter.manager.encoder.source.labels.index("Beagle")
        == 162
    )


@pytest.fixture
def transformers_folder(tmp_path):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
    config = transformers.ViTConfig(**sizes, id2label=dict(enumerate(CLASSES)))
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path)
    settings = {"image_processor_type": "ViTImageProcessor", "size": 32, "image_std": [1, 2, 3]}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    return tmp_path


def test_a_transformers_folder_learns_and_describes_an_onnx_file(transformers_folder, tiny):
    options = {"generic": tiny["generic"], "precision": "fp32"}
    adapter = acclimate.Adapter(transformers_folder, learner="pstarc", step_images=4, **options)
    network = copy.deepcopy(adapter.manager.encoder.source.network.model)
    path = export(network, torch.zeros(2, 3, 32, 32), transformers_folder / "model.onnx")
    exported = acclimate.Adapter(path, **options)
    expected = [(index, pytest.approx(p, abs=1e-4)) for index, p in source_scores(adapter)]
    assert source_scores(exported) == expected
    assert (
        exported.manager.encoder.source.labels.names
        == adapter.manager.encoder.source.labels.names
        == CLASSES
    )
    adapter.predict(pictures(*range(20)))
    assert adapter.describe().steps
    with pytest.raises(SettingError, match="not a timm model"):
        adapter.export(transformers_folder / "out")


def test_a_processor_that_squashes_gets_all_of_a_long_picture(transformers_folder):
    import transformers

    ours, image = load_model(transformers_folder).preprocessing, picture(size=(2048, 100))
    processor = transformers.AutoImageProcessor.from_pretrained(transformers_folder)
    expected = processor(image, return_tensors="pt").pixel_values
    torch.testing.assert_close(ours.normaliser()(ours.crop(image)[None]), expected)


def test_a_multi_label_transformers_model_is_refused_as_such(transformers_folder):
    config = json.loads((path := transformers_folder / "config.json").read_text())
    path.write_text(json.dumps(config | {"problem_type": "multi_label_classification"}))
    with pytest.raises(ModelError, match="multi-label"):
        load_model(transformers_folder)
    reading = load_model(transformers_folder, outputs="sigmoid").outputs
    assert reading.read_scores(torch.zeros(1, 3)).tolist() == [[0.5] * 3]


def test_a_transformers_model_with_no_head_is_refused(transformers_folder):
    import transformers

    transformers.AutoModel.from_pretrained(transformers_folder).save_pretrained(transformers_folder)
    with pytest.raises(ModelError, match="no weights for classifier"):
        load_model(transformers_folder)
