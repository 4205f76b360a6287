"""Gathering images into steps, the guard, the memory budget, and export."""

import io
import zipfile
from dataclasses import replace

import pytest
import timm
import torch

import acclimate
from acclimate import options
from acclimate.learners import Learner
from tests.helpers import (
    CLASSES,
    TOY_PREPROCESSING,
    answer,
    create_toy_learner,
    encoded,
    files,
    new_stream,
    picture,
    pictures,
    toy_module,
    with_crops,
)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


class Scripted(Learner):
    """Its weight counts its steps. `say` turns the true classes of a batch into its answers."""

    def __init__(self, say):
        super().__init__(create_toy_learner("bn").trainer)
        self.weight, self.say = torch.zeros(1), say

    def step(self, batch):
        self.weight += 1
        return self.infer(batch.crops)

    def infer(self, crops):
        return self.say[0](9 * torch.eye(5)[crops[:, 0, 0, 0].long()]), torch.ones(len(crops), 24)

    def tensors(self):
        return {"weight": self.weight}


def scripted_stream(say, *, guard=True):
    settings = {"learner": "pstarc", "guard": guard, "step_images": 64}
    return new_stream("source", 2048, lambda _: Scripted(say), **settings)


def telling(count, seed):
    """Images whose crops tell their class."""
    crops = [torch.full((3, 4, 4), at % 5, dtype=torch.uint8) for at in range(count)]
    return replace(encoded(count, seed), crops=crops)


HARMS = {
    "non_finite": lambda logits: logits * torch.nan,
    "collapse": lambda logits: torch.eye(5)[0].expand_as(logits),
    "disagreement": lambda logits: logits.roll(1, 1),
}


@pytest.mark.parametrize("harm", HARMS)
def test_the_guard_undoes_a_harmful_step_and_then_starts_over(harm):
    stream = scripted_stream(say := [lambda logits: logits])
    answers = answer(stream, telling(256, seed=0), 64)
    assert answers[-64:].argmax(1).equal(torch.arange(192, 256) % 5)
    assert stream.learning.take_outcomes() == [None] * 4

    say[0] = HARMS[harm]
    for seed, steps_kept in ((1, 4), (2, 0)):
        images = telling(64, seed)
        torch.testing.assert_close(answer(stream, images), images.logits.softmax(1))
        assert stream.learning.take_outcomes() == [harm]
        assert stream.learning.learner.weight == steps_kept
    assert (stream.describe().rollbacks, stream.describe().learner_in_use) == (2, False)


def test_a_learner_that_turns_bad_between_steps_stops_answering():
    stream = scripted_stream(say := [lambda logits: logits])
    answer(stream, telling(256, seed=0), 64)
    say[0] = HARMS["disagreement"]
    answer(stream, telling(16, seed=1), 1)
    assert (stream.describe().steps, stream.describe().learner_in_use) == (4, False)


def test_a_learner_that_beats_the_model_but_not_the_streams_method_does_not_answer():
    def half_right(logits):
        return logits.where(torch.arange(len(logits))[:, None] % 2 == 0, frozen.pop(0))

    images, in_use = telling(256, seed=0), {}
    for method in ("source", "consensus"):
        frozen, stream = list(images.logits.split(64)), scripted_stream([half_right])
        stream.configure({"method": method})
        answers, in_use[method] = answer(stream, images, 64), stream.describe().learner_in_use
    assert in_use == {"source": True, "consensus": False}
    assert answers.equal(answer(new_stream(shortcut=None), images, 64))


def test_without_the_guard_harm_stays_but_nan_is_never_stored():
    stream = scripted_stream(say := [HARMS["disagreement"]], guard=False)
    assert answer(stream, telling(64, seed=0)).argmax(1).equal((torch.arange(64) + 1) % 5)
    say[0] = HARMS["non_finite"]
    assert answer(stream, telling(64, seed=1)).isfinite().all()
    assert all(column.isfinite().all() for column in stream.bank.columns.values())


def test_a_step_that_runs_out_of_memory_is_counted_and_the_images_are_answered():
    def fail(logits):
        raise torch.OutOfMemoryError

    stream, images = scripted_stream([fail]), telling(64, seed=0)
    torch.testing.assert_close(answer(stream, images), images.logits.softmax(1))
    assert stream.learning.take_outcomes() == ["out_of_memory"]


@pytest.mark.parametrize("learner", options.LEARNERS)
def test_one_image_a_request_learns_what_one_large_request_does(learner):
    images, weights = with_crops(encoded(50)), []
    for batch_size in (1, 50):
        stream = new_stream(learner=learner, guard=False, step_images=16)
        answer(stream, images, batch_size)
        assert stream.describe().steps == 3
        weights.append(stream.learning.learner.tensors())
    torch.testing.assert_close(*weights)


@pytest.mark.parametrize("method", options.METHODS)
def test_every_method_reads_the_learners_outputs(method):
    images, plain = telling(128, seed=0), new_stream(method)
    stream = scripted_stream([HARMS["disagreement"]], guard=False)
    stream.configure({"method": method})
    assert (
        answer(stream, images).argmax(1) != answer(plain, images).argmax(1)
    ).float().mean() > 0.5


def test_repeats_and_a_frozen_frame_teach_nothing(tiny):
    adapter = acclimate.Adapter(
        toy_module(),
        preprocessing=TOY_PREPROCESSING,
        generic=tiny["generic"],
        precision="fp32",
        learner="pstarc",
        step_images=10,
    )
    for _ in range(5):
        adapter.predict(pictures(*range(8)) * 2)
    for number in range(40):
        frame = picture(0)
        frame.putpixel((number, 30), (0, 0, 0))
        adapter.predict(frame)
    assert (adapter.describe().bank_size, adapter.describe().steps) == (48, 0)


def test_learners_stay_within_the_memory_budget(tiny):
    adapter = acclimate.Adapter(**tiny, precision="fp32", stream_memory=12, step_images=64)
    adapter.configure("a", learner="pstarc")
    adapter.predict(picture(), stream="b")
    with pytest.raises(acclimate.TooManyStreamsError, match="12 MiB"):
        adapter.configure("b", learner="pstarc", method="knn")
    assert (adapter.describe("b").learner, adapter.describe("b").method) == ("none", "consensus")
    adapter.configure("a", learner="none")
    assert adapter.configure("b", learner="pstarc").learner == "pstarc"


def test_a_step_is_cut_down_to_its_memory(tiny, toy, caplog):
    steps = []
    for step_memory in (16, 32, 4096):
        settings = {"learner": "pstarc", "step_images": 24, "step_memory": step_memory}
        adapter = acclimate.Adapter(
            tiny["model"], generic=toy["generic"], **settings, precision="fp32"
        )
        adapter.predict(pictures(*range(24)))
        steps.append(adapter.describe().steps)
    assert steps[0] > steps[1] > steps[2] == 1
    assert caplog.text.count("fit into step_memory") == 2


def test_a_stream_learns_over_http_and_its_export_loads_in_plain_timm(server, tmp_path):
    settings = {"method": "source", "learner": "pstarc", "guard": False, "step_images": 4}
    assert server.get("/export?stream=pupil").status_code == 404
    assert server.put("/streams/pupil", json=settings).json().items() >= settings.items()
    before = server.read_metrics()
    for seed in range(8):
        (last,) = server.post("/predict?stream=pupil", files=files(seed)).json()["predictions"]

    zipfile.ZipFile(io.BytesIO(server.get("/export?stream=pupil").content)).extractall(tmp_path)
    model = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    confidence = float(model(transform(picture(7))[None]).softmax(1).max())
    assert confidence == pytest.approx(last["confidence"], abs=1e-4)
    assert confidence != pytest.approx(last["source"]["confidence"], abs=1e-4)
    assert model.pretrained_cfg["label_names"] == CLASSES

    server.put("/streams/pupil", json={"guard": True, "learning_rate": 1e6})
    server.post("/predict?stream=pupil", files=files(*range(8, 24)))
    info, after = server.get("/streams/pupil").json(), server.read_metrics()
    counted = sum(
        after[key] - before[key] for key in after if key[0] == "acclimate_rollbacks_total"
    )
    assert counted == info["rollbacks"] > 0
    steps = ("acclimate_learner_steps_total",)
    assert after[steps] - before[steps] == info["steps"]


def test_export_needs_a_learner_and_never_overwrites(adapter, tmp_path):
    adapter.configure()
    with pytest.raises(acclimate.SettingError, match="no learner"):
        adapter.export(tmp_path / "new")
    adapter.configure(learner="tent")
    with pytest.raises(acclimate.SettingError, match="never overwritten"):
        adapter.export(tmp_path)
