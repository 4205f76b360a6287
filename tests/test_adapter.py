import dataclasses
import inspect
import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import timm
import torch

import acclimate
from acclimate.types import StreamKey
from tests.every_call import check_against_the_cpu
from tests.helpers import CLASSES, DEVICES, needs_cuda, picture, pictures, saved
from tests.toy import clustered

ERRORS = """Acclimate BadImages Feedback Image Label Model Request Setting State TooManyStreams
    UnknownStream ModelServer Scores UnknownImage"""
TYPES = """Adapter AsyncClient ClassScore Client ModelInfo Neighbour Prediction Preprocessing
    Signals StreamInfo Decoding Folder Labels decode_image encode_image find_images retrain
    scan_folder locate TrueLabel"""
FIELDS = {
    "Prediction": """id label class_index confidence top source adapted shadow neighbours
        unfamiliar name""",
    "ClassScore": "label class_index confidence top",
    "Neighbour": "id weight",
    "Signals": """window drift estimated_accuracy changed_share class_mix commonest_changes
        repeated_share no_estimate_reason unfamiliar_share skipped_share""",
    "StreamInfo": """name method bank_size bank_capacity labels images changed learner guard
        step_images learning_rate steps rollbacks learner_in_use shadow own_shadow signals
        measured_accuracy overrides predictors status reason classes priors costs frozen
        copy_of trouble trouble_since""",
    "ModelInfo": """model generic method learner device precision engines labels aliases weights
        preprocessing assumed_preprocessing outputs shadow_engine bit_depth bands reference
        fingerprint""",
}
CALLS = {
    "predict": "images stream top_k explain learn names logits probabilities",
    "labels": "stream",
    "erase": "image stream",
    "feedback": "labels stream",
    "suggest": "count stream purpose",
    "streams": "search limit",
    "describe": "stream",
    "history": "stream",
    "configure": "stream settings",
    "forget": "stream",
    "set_shadow": "shadow",
    "model": "",
}


def test_the_public_names_and_calls_are_these():
    names = TYPES.split() + [f"{each}Error" for each in ERRORS.split()]
    assert sorted(acclimate.__all__) == sorted(names)
    assert all(getattr(acclimate, name).__name__ == name for name in names)
    for kind in (acclimate.Adapter, acclimate.Client, acclimate.AsyncClient):
        found = {
            name: list(inspect.signature(getattr(kind, name)).parameters)[1:] for name in CALLS
        }
        assert found == {name: each.split() for name, each in CALLS.items()}


def test_the_keywords_and_the_fields_of_replies_are_these():
    assert " ".join(inspect.signature(acclimate.Adapter).parameters) == (
        "model checkpoint checkpoint_key head_activation model_version model_timeout labels "
        "preprocessing outputs bit_depth bands generic reference check_reference device precision "
        "decode_memory method learner guard step_images learning_rate bank_capacity answers_kept "
        "prediction_log max_streams stream_memory step_memory search renormalise shortcut shadow "
        "thumbnails"
    )
    settings = [field.name for field in dataclasses.fields(acclimate.options.StreamSettings)]
    settings += ["shadow", "classes", "priors", "costs", "frozen", "copy_of"]
    assert list(acclimate.options.Overrides.__annotations__) == settings
    for kind, names in FIELDS.items():
        assert [
            field.name for field in dataclasses.fields(getattr(acclimate, kind))
        ] == names.split()


def test_the_library_needs_none_of_the_services_packages(tiny):
    program = (
        "import sys, acclimate, PIL.Image\n"
        f"acclimate.Adapter(**{tiny}, precision='fp32').predict(PIL.Image.new('RGB', (9, 9)))\n"
        "print(*sys.modules)"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "timm" in loaded
    assert not loaded & {
        "fastapi",
        "pydantic",
        "redis",
        "faiss",
        "openvino",
        "platformdirs",
        "acclimate_service",
    }


def test_a_pretend_gpu_has_every_tensor_and_is_waited_for_twice_at_most(tiny, toy):
    program = [sys.executable, "-m", "tests.second_device", *tiny.values(), *toy.values()]
    subprocess.run(program, check=True, cwd=Path(__file__).parents[1])


@needs_cuda
def test_every_call_on_cuda_is_as_on_the_cpu(tiny):
    check_against_the_cpu(*tiny.values(), "cuda")


@needs_cuda
def test_auto_on_cuda_replays_graphs_for_several_threads(tiny):
    adapter, images = acclimate.Adapter(**tiny, device="cuda"), pictures(*range(70))
    assert all("CUDA graphs" in engine for engine in adapter.model().engines)
    with ThreadPoolExecutor(4) as threads:
        first, *others = threads.map(lambda name: adapter.predict(images, stream=name), "abcd")
    for other in others:
        assert [each.confidence for each in other] == pytest.approx([p.confidence for p in first])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 2e-2)])
def test_source_is_what_plain_timm_says(tiny, device, precision, tolerance):
    model = timm.create_model(f"local-dir:{tiny['model']}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images = pictures(*range(20))
    expected = model(torch.stack([transform(image) for image in images])).softmax(1).tolist()

    adapter = acclimate.Adapter(**tiny, method="source", device=device, precision=precision)
    for prediction, row in zip(adapter.predict(images), expected, strict=True):
        assert prediction.top[0] == prediction.source
        scores = {score.label: score.confidence for score in prediction.top}
        assert [scores[name] for name in CLASSES] == pytest.approx(row, abs=tolerance)


def test_one_image_or_many_in_any_form(adapter):
    arrays = np.stack(pictures(1, 2))
    ids = [prediction.id for prediction in adapter.predict(arrays)]
    assert [prediction.id for prediction in adapter.predict(iter(pictures(1, 2)))] == ids
    assert [prediction.id for prediction in adapter.predict(arrays[1])] == ids[1:]
    assert adapter.predict([]) == []
    for whole in (io.BytesIO(saved(picture(2))), bytearray(saved(picture(2)))):
        assert [prediction.id for prediction in adapter.predict(whole)] == ids[1:]


def test_the_callers_torch_modes_do_not_reach_a_stream(adapter):
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        first = adapter.predict(pictures(*range(20)), stream="a")
    assert first == adapter.predict(pictures(*range(20)), stream="b")
    assert adapter.feedback({first[0].id: "cat"}, stream="a").labels == 1


def test_streams_never_influence_each_other_and_forgetting_restores(toy):
    adapter, images = acclimate.Adapter(**toy, precision="fp32"), clustered(range(30))
    first = adapter.predict(images, stream="a")
    adapter.predict(clustered(range(30, 120)), stream="a")
    assert [each.class_index for each in adapter.predict(images, stream="a")] == [0, 1, 2] * 10
    assert [each.class_index for each in first] != [0, 1, 2] * 10
    assert adapter.predict(images, stream="b") == first
    bobs, batch = StreamKey("bob", "a"), adapter.manager.encode(images, exact=False)
    assert adapter.manager.answer(bobs, batch, top_k=5, explain=False).predictions == first
    adapter.forget("a")
    assert adapter.predict(images, stream="a") == first


def test_a_bad_image_changes_nothing(adapter):
    with pytest.raises(acclimate.BadImagesError, match=r"gone\.jpg") as raised:
        adapter.predict([picture(), b"", "gone.jpg"])
    assert list(raised.value.reasons) == [1, 2]
    assert adapter.streams() == []


def test_changing_the_method_keeps_the_bank(adapter):
    adapter.predict(pictures(1, 2, 3))
    info = adapter.configure(method="source")
    assert (info.method, info.bank_size, info.images) == ("source", 3, 3)
    (prediction,) = adapter.predict(picture(4))
    assert prediction.top[0] == prediction.source


def test_several_extractors_weigh_the_same(tiny):
    adapter = acclimate.Adapter(
        tiny["model"], generic=[tiny["generic"], tiny["model"]], precision="fp32"
    )
    features = adapter.manager.encoder.encode(
        [adapter.manager.encoder.prepare(picture())]
    ).generic_features
    assert features[0, :64].square().sum().item() == pytest.approx(0.5, abs=1e-4)


def test_the_number_of_streams_is_bounded(tiny):
    adapter = acclimate.Adapter(**tiny, max_streams=1, precision="fp32")
    adapter.predict(picture(), stream="a")
    with pytest.raises(acclimate.TooManyStreamsError, match="limit of 1"):
        adapter.predict(picture(), stream="b")


@pytest.mark.parametrize(
    "wrong",
    [
        {"method": "magic"},
        {"learner": "magic"},
        {"step_images": 1},
        {"learning_rate": float("nan")},
        {"device": "cuda:99"},
        {"precision": "fp8"},
        {"search": "annoy"},
        {"bank_capacity": 0},
        {"generic": []},
    ],
)
def test_settings_are_checked_before_models_load(wrong):
    with pytest.raises(acclimate.SettingError, match=next(iter(wrong))):
        acclimate.Adapter("no-such-model", **wrong)
