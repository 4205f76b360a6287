"""A steady stream skips the extractor, and nothing that a user relies on is lost by it."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import normalize

import acclimate
from acclimate.bank import CHOSEN, SAMPLED, SKIPPED
from acclimate.engines.encoder import Encoded
from acclimate.streams.journal import Journal
from acclimate.streams.student import Examples, Student, Tuning
from acclimate.types import StreamKey
from acclimate_service.cli.replay.details import measure_auroc
from benchmarks.harness import serving
from tests.helpers import answer, new_stream, picture, saved
from tests.test_ensemble import as_reference
from tests.toy import clustered, clustered_files

CLASSES = 5


def steady(count, seed=0, shares=(1,) * CLASSES):
    """The source favours class 0, but its features tell the classes apart, most of the time."""
    centres, noise = torch.Generator().manual_seed(12345), torch.Generator().manual_seed(seed)
    truth = torch.tensor(shares).float().multinomial(count, True, generator=noise)

    def cluster(width, spread):
        points = torch.randn(CLASSES, width, generator=centres)[truth]
        return normalize(points + spread * torch.randn(count, width, generator=noise))

    logits = 2 * torch.eye(CLASSES)[truth] + torch.randn(count, CLASSES, generator=noise)
    logits[:, 0] += 1.5
    ids = [f"{seed}/{at}" for at in range(count)]
    return Encoded(ids, logits, cluster(24, 1.3), cluster(64, 0.8)), truth


def warmed_up(**options):
    answer(stream := new_stream(**options), steady(640)[0], 32)
    return stream


def routes_of(stream, images):
    return stream.bank.route[stream.bank.find_rows(images.ids)]


def test_most_images_are_skipped_and_keep_their_gain():
    stream, (images, truth) = warmed_up(), steady(1024, seed=1)
    found = answer(stream, images, 32).argmax(1)
    routes = routes_of(stream, images)
    assert (routes == SKIPPED).float().mean() > 0.7
    assert {SAMPLED, CHOSEN} < set(routes.tolist())
    assert (images.logits.argmax(1) == truth).float().mean() < 0.7
    assert (found == truth).float().mean() > 0.98
    signals = stream.describe().signals
    assert signals.skipped_share == pytest.approx(
        routes[-256:].tolist().count(SKIPPED) / 256, abs=1e-3
    )
    assert signals.repeated_share < 0.1
    assert abs(signals.estimated_accuracy.adapted.accuracy - 0.99) <= 0.06


def test_a_skipped_images_generic_features_are_never_read():
    first, second, (images, _) = warmed_up(), warmed_up(), steady(256, seed=1)
    expected = answer(first, images, 32)
    is_skipped = (routes_of(first, images) == SKIPPED)[:, None]
    blind = replace(images, generic_features=images.generic_features.masked_fill(is_skipped, 0))
    assert answer(second, blind, 32).equal(expected)


def test_only_the_random_sample_is_evidence():
    stream, (images, _) = warmed_up(), steady(512, seed=1)
    answer(stream, images, 32)
    rows = stream.bank.find_rows(images.ids)
    assert stream.bank.is_near_duplicate[rows].equal(stream.bank.route[rows] != SAMPLED)
    # Whatever an image shows, its id alone decides.
    other = replace(steady(512, seed=2)[0], ids=images.ids)
    answer(twin := warmed_up(), other, 32)
    assert (routes_of(twin, other) == SAMPLED).equal(stream.bank.route[rows] == SAMPLED)


@pytest.mark.parametrize("seen_by", ["source_features", "generic_features"])
def test_a_change_ends_it_for_a_while(seen_by):
    stream, (images, _) = warmed_up(), steady(1280, seed=1)
    moved = normalize(
        getattr(images, seen_by) + normalize(torch.ones_like(getattr(images, seen_by)))
    )
    answer(stream, images := replace(images, **{seen_by: moved}), 32)
    is_sampled = (routes_of(stream, images) == SAMPLED).view(-1, 32).all(1).tolist()
    assert is_sampled.index(True) <= (1 if seen_by == "source_features" else 4)
    assert sum(is_sampled) >= 5
    assert stream.describe().signals.skipped_share > 0.5


def test_after_a_change_the_skipped_images_from_well_before_it_are_evidence():
    stream, (images, _) = warmed_up(), steady(256, seed=1)
    bank = stream.bank
    skipped = (bank.route == SKIPPED).nonzero().flatten()
    assert bank.is_near_duplicate[skipped].all()
    moved = {
        name: normalize(getattr(images, name) + 0.06)
        for name in ("source_features", "generic_features")
    }
    answer(stream, replace(images, **moved), 32)
    assert stream.describe().signals.drift.changes == 1
    assert bank.is_near_duplicate[skipped[[0, -1]]].tolist() == [False, True]


def test_a_student_that_the_sample_contradicts_is_dropped():
    stream, (images, truth) = warmed_up(), steady(512, seed=1)
    # The same features as ever, but no longer those of each image's class.
    muddled = replace(images, source_features=images.source_features.roll(1, 0))
    found = answer(stream, muddled, 32).argmax(1)
    assert (found == truth)[128:].float().mean() > 0.9


def test_a_source_that_says_nothing_of_the_answers_skips_nothing():
    stream, (images, truth) = new_stream(), steady(640)
    noise = torch.randn(640, 24, generator=torch.Generator().manual_seed(1))
    weak = torch.eye(CLASSES)[truth] + noise[:, :CLASSES]
    found = answer(stream, replace(images, source_features=normalize(noise), logits=weak), 32)
    assert (found.argmax(1) == truth)[256:].float().mean() > 0.9
    assert not stream.bank.route.any()


def test_a_rare_class_keeps_its_recall():
    images, truth = steady(2048, shares=(30, 30, 30, 30, 3))
    on, off = (answer(new_stream(shortcut=each), images, 32) for each in (Tuning(), None))
    recalls = [(each.argmax(1) == truth)[truth == 4].float().mean() for each in (on, off)]
    assert recalls[0] >= recalls[1] - 0.05 > 0.5


def test_strangers_still_stand_out():
    stream, (images, _) = warmed_up(reference=as_reference(list(range(200)))), steady(480, seed=1)
    is_stranger, noise = torch.arange(480) % 24 == 5, torch.Generator().manual_seed(3)
    for features in (images.source_features, images.generic_features):
        features[is_stranger] = normalize(torch.randn(20, features.shape[1], generator=noise))
    answer(stream, images, 32)
    assert stream.describe().signals.skipped_share > 0.5
    scores = stream.bank.unfamiliar[stream.bank.find_rows(images.ids)]
    assert measure_auroc(scores[is_stranger], scores[~is_stranger]) > 0.9


@pytest.mark.parametrize(
    "setting", [{"frozen": True}, {"costs": {"1": 5}}, {"priors": {"1": 0.5}}, {"method": "knn"}]
)
def test_some_settings_need_every_image(setting):
    stream, (images, _) = warmed_up(class_names=list("01234")), steady(64, seed=1)
    stream.configure(setting)
    answer(stream, images, 32)
    assert not routes_of(stream, images).any()


def test_it_keeps_to_the_classes_that_can_occur():
    stream, (images, _) = new_stream(class_names=list("01234")), steady(640, shares=(0, 1, 1, 1, 0))
    stream.configure({"classes": [1, 2, 3]})
    assert not answer(stream, images, 32)[:, [0, 4]].any()
    assert stream.describe().signals.skipped_share > 0.5


@settings(max_examples=5)
@given(st.integers(0, 3), st.sampled_from([1, 7, 32]), st.booleans())
def test_a_restart_or_a_deferred_refit_changes_no_answer(batches, size, is_deferred):
    stream, (images, _) = warmed_up(), steady(96 + 40, seed=1)
    parts = [images.select(at.tolist()) for at in torch.arange(len(images)).split(size)]
    for part in parts[:batches]:
        stream.answer(part)
    stored = Journal(stream).collect(bulk=True, final=True)
    twin = Journal.restore(new_stream(), stored, torch.device("cpu"), {}).stream
    for part in parts[batches:]:
        found = twin.answer(part, defer=is_deferred).probabilities
        twin.catch_up()
        assert found.equal(stream.answer(part).probabilities)
    assert twin.shortcut.skipped


def test_a_single_image_does_not_wait_for_a_refit(monkeypatch):
    stream, refits = warmed_up(shortcut=None), []
    method = stream.find_method("consensus")
    fit_bank = method._fit_bank
    monkeypatch.setattr(method, "_fit_bank", lambda: refits.append(1) or fit_bank())
    images = steady(70, seed=1)[0]
    for at in range(len(images)):
        before = len(refits)
        stream.answer(images.select([at]), defer=True)
        assert len(refits) == before
        if stream.is_behind:
            stream.catch_up()
    assert len(refits) == 1


def test_the_students_thresholds_hold_on_other_images():
    (images, truth), (later, later_truth) = steady(512), steady(4096, seed=1)
    answers = torch.eye(CLASSES)[truth]
    examples = images.source_features, images.logits.softmax(1), answers, torch.zeros(512, 2)
    student = Student.fit(Examples(*examples, images.generic_features), Tuning())
    guess = student.guess(later.source_features, later.logits.softmax(1))
    assert float(guess.is_sure.float().mean()) == pytest.approx(
        student.thresholds.sure_share, abs=0.05
    )
    is_wrong = guess.answers.argmax(1) != later_truth
    assert (is_wrong & guess.is_sure).float().mean() < 2 * Tuning.disagreement
    assert is_wrong[~guess.is_sure].float().mean() > 0.05


@pytest.fixture(scope="module")
def skipping(toy):
    """An adapter with a steady stream, and the count of images that its extractor has seen."""
    adapter, extracted = acclimate.Adapter(**toy, precision="fp32"), []
    engine = adapter.manager.encoder.engines[1]
    start = engine.start
    engine.start = lambda crops: extracted.append(len(crops)) or start(crops)
    for first in range(0, 384, 32):
        adapter.predict(clustered(range(first, first + 32)))
    return adapter, extracted


def test_the_extractor_does_not_run_on_what_is_skipped(skipping, toy):
    (adapter, extracted), images = skipping, clustered(range(400, 464))
    extracted.clear()
    found = adapter.predict(images)
    assert 0 < sum(extracted) < 32
    plain = acclimate.Adapter(**toy, precision="fp32", shortcut=False).predict(images, learn=False)
    assert [each.source for each in found] == [each.source for each in plain]
    assert sum(each.changed for each in found) > 5
    assert all(0 <= each.unfamiliar <= 1 for each in found)

    extracted.clear()
    assert all(each.neighbours for each in adapter.predict(images, explain=True))
    assert sum(extracted) == 64


def test_a_skipped_image_can_be_labelled_and_erased(skipping):
    adapter, images = skipping[0], clustered(range(500, 532))
    found, stream = adapter.predict(images), adapter.manager.pool.streams[StreamKey("", "default")]
    at = stream.bank.route[stream.bank.find_rows([p.id for p in found])].tolist().index(SKIPPED)
    label = (found[at].class_index + 1) % 3
    assert adapter.feedback({found[at].id: label}).measured_accuracy.adapted == 0
    for _ in range(2):
        assert adapter.predict(images)[at].class_index == label
    assert stream.bank.route[stream.bank.find_rows([found[at].id])] == CHOSEN
    assert "student" in stream.state_dict()
    adapter.erase(found[at].id)
    assert "student" not in stream.state_dict()


def test_a_server_skips_as_the_library_does_and_says_so(toy):
    adapter = acclimate.Adapter(**toy, precision="fp32")
    flags = "--model", toy["model"], "--generic", toy["generic"], "--precision", "fp32"
    with serving(*flags) as server:
        for seeds in [*(range(at, at + 32) for at in range(0, 320, 32)), *zip(range(320, 384))]:
            found = server.post("/predict", files=clustered_files(seeds)).json()["predictions"]
            expected = [each.confidence for each in adapter.predict(clustered(seeds))]
            assert [each["confidence"] for each in found] == pytest.approx(expected, abs=1e-3)
        share = server.get("/streams/default").json()["signals"]["skipped_share"]
        metrics = server.read_metrics()
        # One that is too large to be kept for the extractor is cropped at once.
        large = saved(picture(1, (700, 600)))
        assert server.post("/predict", content=large).is_success
    assert share == adapter.describe().signals.skipped_share > 0.2
    assert metrics["acclimate_stream_skipped_ratio", "default"] == share
    assert metrics["acclimate_skipped_images_total",] == round(256 * share)


def test_it_can_be_turned_off(toy):
    adapter = acclimate.Adapter(**toy, precision="fp32", shortcut=False)
    for first in range(0, 320, 32):
        adapter.predict(clustered(range(first, first + 32)))
    assert adapter.describe().signals.skipped_share == 0
