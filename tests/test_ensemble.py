"""The predictors that `consensus` can join: a renormalised model, a reference and feedback."""

from dataclasses import replace

import pytest
import torch
from PIL import Image, ImageChops
from torch import nn
from torch.nn.functional import cross_entropy, normalize

import acclimate
from acclimate.bank.probe import Probe
from acclimate.bank.reference import Reference
from acclimate.engines.renormaliser import Renormaliser
from acclimate.imaging.preprocessing import Preprocessing
from acclimate.streams.journal import Journal
from acclimate.types import StreamKey
from benchmarks.harness import load_model
from tests.helpers import CLASSES, DEVICES, answer, encoded, new_stream
from tests.toy import clustered

PREPROCESSING = Preprocessing(size=(8, 8), crop_pct=1.0, crop_mode="squash")


def crop_all(images):
    return torch.stack(list(map(PREPROCESSING.crop, images)))


def tinted(seeds):
    return [Image.blend(each, Image.new("RGB", each.size, "red"), 0.8) for each in clustered(seeds)]


def accuracy(classes, seeds):
    return sum(index == seed % 3 for index, seed in zip(classes, seeds, strict=True)) / len(seeds)


@pytest.fixture(scope="module")
def module():
    """Trained on the pictures of `clustered`, with two BatchNorm layers."""
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 16)]
    module = nn.Sequential(*layers, nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3))
    inputs = PREPROCESSING.normaliser()(crop_all(clustered(range(3000, 3150))))
    optimiser = torch.optim.Adam(module.parameters(), 0.02)
    with torch.enable_grad():
        for _ in range(80):
            optimiser.zero_grad()
            cross_entropy(module(inputs), torch.arange(150) % 3).backward()
            optimiser.step()
    return module.eval()


@pytest.fixture
def start(module, toy):
    def start(**options):
        options = {"generic": toy["generic"], "precision": "fp32", "labels": CLASSES} | options
        return acclimate.Adapter(module, preprocessing=PREPROCESSING, **options)

    return start


@pytest.fixture
def passes(monkeypatch):
    """The number of images in each pass of the renormalised model."""
    counts, run = [], Renormaliser.run

    def count(self, crops, *rest):
        counts.append(len(crops))
        return run(self, crops, *rest)

    monkeypatch.setattr(Renormaliser, "run", count)
    return counts


def send(adapter, images, batch_size=32, **options):
    batches = (images[at : at + batch_size] for at in range(0, len(images), batch_size))
    return [each for batch in batches for each in adapter.predict(batch, **options)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("cut", [40, 1, 25])
def test_the_first_layers_moments_are_those_of_the_counted_images(module, device, cut):
    source, crops = load_model(module, preprocessing=PREPROCESSING), crop_all(tinted(range(41)))
    renormaliser = Renormaliser(source, torch.device(device), bf16=False)
    counted = torch.arange(41, device=device) < 40
    _, moments = renormaliser.run(crops[:cut], counted[:cut], None, 1.0)
    _, moments = renormaliser.run(crops[cut:], counted[cut:], moments, 1 - cut / 40)
    with torch.no_grad():
        values = module[0](PREPROCESSING.normaliser()(crops[:40]))
    variance, mean = torch.var_mean(values, (0, 2, 3), correction=0)
    torch.testing.assert_close(moments[:, :8].cpu(), torch.stack([mean, variance]))


@pytest.mark.parametrize("batch_size", [1, 32])
def test_a_tinted_stream_is_renormalised(start, batch_size):
    adapter, seeds = start(), range(64, 160)
    predictions = send(adapter, tinted(range(160)), batch_size)[64:]
    assert accuracy([each.source.class_index for each in predictions], seeds) < 0.7
    assert accuracy([each.class_index for each in predictions], seeds) > 0.95
    assert adapter.describe().predictors == ["renormalised"]


def test_it_can_be_turned_off(start, passes):
    adapter = start(renormalise=False)
    send(adapter, tinted(range(96)))
    assert (passes, adapter.describe().predictors) == ([], ["source"])


@pytest.mark.parametrize("index", range(3))
def test_a_stream_of_one_class_keeps_the_sources_answers(start, index):
    adapter = start()
    predictions = send(adapter, clustered(range(index, 480, 3)))
    assert [each.class_index for each in predictions] == [
        each.source.class_index for each in predictions
    ]
    assert adapter.describe().predictors == ["source"]


def test_an_unshifted_stream_stops_paying_until_it_changes(start, passes):
    adapter = start()
    send(adapter, clustered(range(256)))
    assert sum(passes) == 64
    glare = Image.new("RGB", (96, 64), (120, 0, 0))
    send(adapter, [ImageChops.add(each, glare) for each in clustered(range(256, 416))])
    assert adapter.describe().signals.drift.changes
    assert sum(passes) > 64


def test_a_trial_late_in_a_stream_is_judged(start):
    adapter = start()
    send(adapter, tinted(range(640)))
    with adapter.manager.pool.use(StreamKey("", "default")) as stream:
        stream.bank.changed_at = stream.bank.clock
    seeds = range(700, 892)
    predictions = send(adapter, tinted(seeds), 8)[96:]
    assert "renormalised" in adapter.describe().predictors
    assert accuracy([each.class_index for each in predictions], seeds[96:]) > 0.95


def test_a_frozen_camera_neither_pays_for_the_trial_nor_uses_it_up(start, passes):
    adapter, (still,) = start(), tinted([0])
    send(adapter, tinted(range(8)))
    frames = [still.copy() for _ in range(96)]
    for at, frame in enumerate(frames):
        frame.putpixel((at, 0), (0, 0, 0))
    send(adapter, frames)
    assert sum(passes) == 8
    send(adapter, tinted(range(8, 104)))
    assert adapter.describe().predictors == ["renormalised"]


@pytest.mark.parametrize("gap", ["another method", "a failure"])
def test_it_goes_on_after_a_gap(start, monkeypatch, gap):
    adapter, seeds = start(), range(192, 256)
    send(adapter, tinted(range(128)))
    with monkeypatch.context() as patch:
        patch.setattr(Renormaliser, "run", fail)
        adapter.configure(method="source" if gap == "another method" else None)
        send(adapter, tinted(range(128, 192)))
        adapter.configure(method="consensus")
    assert accuracy([each.class_index for each in send(adapter, tinted(seeds))], seeds) > 0.95


def test_a_layer_may_hold_several_rows_for_each_image():
    layers = [nn.Flatten(0, 1), nn.Flatten(), nn.BatchNorm1d(64), nn.Unflatten(0, (-1, 3))]
    module = nn.Sequential(*layers, nn.Flatten(), nn.Linear(192, 3)).eval()
    source, crops = load_model(module, preprocessing=PREPROCESSING), crop_all(tinted(range(5)))
    run = Renormaliser(source, torch.device("cpu"), bf16=False).run
    masked = run(crops, torch.arange(5) < 4, None, 1.0)[1]
    torch.testing.assert_close(masked, run(crops[:4], torch.arange(4) < 4, None, 1.0)[1])


def fail(*_):
    raise RuntimeError("device lost")


def test_a_failing_second_pass_leaves_the_frozen_models_answers(start, monkeypatch, caplog):
    expected = send(start(renormalise=False), tinted(range(96)))
    monkeypatch.setattr(Renormaliser, "run", fail)
    assert send(start(), tinted(range(96))) == expected
    assert "device lost" in caplog.text


def test_streams_do_not_share_statistics(start):
    alone, shared, images = start(), start(), tinted(range(96))
    for at in range(0, 96, 32):
        shared.predict(clustered(range(at, at + 32)), stream="other")
        assert shared.predict(images[at : at + 32]) == alone.predict(images[at : at + 32])
    assert shared.describe().predictors == ["renormalised"]


def test_a_restored_stream_goes_on_as_it_would_have(start):
    manager, images = start().manager, tinted(range(128))
    stream = manager.factory.create("door")
    stream.answer(manager.encode(images[:96], exact=False))
    parts = Journal(stream).collect(bulk=True, final=True)
    restored = manager.factory.restore("door", parts, {}).stream
    assert restored.describe().predictors == ["renormalised"]
    later = manager.encode(images[96:], exact=False)
    assert restored.answer(later).probabilities.equal(stream.answer(later).probabilities)
    assert restored.bank.renormalised_logits.equal(stream.bank.renormalised_logits)


def as_reference(positions, classes=5):
    images = encoded(1000, seed=9, classes=classes).select(positions)
    label = torch.tensor(positions) % classes
    return Reference(images.generic_features, 6 * torch.eye(classes)[label], label)


SHIFT = normalize(torch.randn(64, generator=torch.Generator().manual_seed(1)), dim=0)
TRUTH = torch.arange(320) % 5


def confused():
    """Shifted, under a source that has classes 0 and 1 the wrong way round."""
    images = encoded(320)
    logits = 0.3 * images.logits[:, [1, 0, 2, 3, 4]]
    return replace(
        images, logits=logits, generic_features=normalize(images.generic_features + SHIFT)
    )


def recall(answers, classes):
    return (answers.argmax(1) == TRUTH)[torch.isin(TRUTH, torch.tensor(classes))].float().mean()


@pytest.mark.parametrize(
    "positions",
    [range(200), range(15), [at for at in range(500) if at % 5 or at < 25]],
    ids=["whole", "small", "imbalanced"],
)
def test_a_reference_names_the_clusters(positions):
    assert recall(answer(new_stream(), confused(), 32), [0, 1]) < 0.2
    stream = new_stream(reference=as_reference(list(positions)))
    assert recall(answer(stream, confused(), 32), [0, 1]) > 0.85
    assert stream.describe().predictors == ["source", "reference"]


@pytest.mark.parametrize("known", [1, 2, 4])
def test_a_class_that_the_reference_lacks_is_still_answered(known):
    reference = as_reference([at for at in range(200) if at % 5 < known])
    alone = answer(new_stream(), encoded(320), 32)
    helped = answer(new_stream(reference=reference), encoded(320), 32)
    assert recall(helped, [4]) >= recall(alone, [4]) - 0.05 > 0.7


def test_a_class_mix_is_no_shift():
    probe, features = Probe.find(as_reference(list(range(200)))), encoded(500).generic_features
    assert probe.measure_shift(features) == pytest.approx((0, 0), abs=0.1)
    along, across = probe.measure_shift(features[::5])
    assert along > 0.5 > 0.15 > across
    assert probe.measure_shift(features + SHIFT / 2)[1] > 0.4


@pytest.mark.parametrize("known", [0, 3])
def test_a_stored_stream_opens_with_another_reference(known):
    stream = new_stream(reference=as_reference(list(range(200))))
    answer(stream, confused().select(range(300)), 32)
    reference = as_reference([at for at in range(200) if at % 5 < known]) if known else None
    reopened = new_stream(reference=reference)
    reopened.load_state_dict(stream.state_dict())
    classes = answer(reopened, confused().select(range(300, 320))).argmax(1)
    assert ("reference" in reopened.describe().predictors) == bool(known)
    assert (classes[::5] == 0).all() == bool(known)


def test_a_stored_stream_opens_with_the_same_reference_labelled_otherwise():
    reference = as_reference(list(range(200)))
    stream = new_stream(reference=reference)
    answer(stream, confused().select(range(300)), 32)
    reopened = new_stream(reference=replace(reference, label=reference.label.clamp_max(3)))
    reopened.load_state_dict(stream.state_dict())
    assert (answer(reopened, confused().select(range(300, 320))).argmax(1)[::5] == 0).all()


def test_labels_that_the_ensemble_has_right_change_nothing():
    images, stream = encoded(40), new_stream()
    images.logits[:] = 12 * torch.eye(5)[torch.arange(40) % 5]
    answer(stream, images.select(range(30)))
    stream.bank.set_labels({images.ids[at]: at % 5 for at in range(10)})
    answers = answer(stream, images.select(range(30, 40)))
    torch.testing.assert_close(answers, images.logits[30:].softmax(1), atol=0.01, rtol=0)
