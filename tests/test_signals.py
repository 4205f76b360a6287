"""Drift, estimated accuracy and the other signals that need no labels."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import normalize

from acclimate.bank import OF_NO_CLASS
from acclimate.signals.bank_map import lay_out
from acclimate.streams.student import Tuning
from acclimate_service.cli.replay.details import measure_auroc
from benchmarks.harness import serving
from tests.helpers import answer, encoded, files, new_stream
from tests.test_ensemble import as_reference


def shifted(images, by, features=("generic_features",)):
    def shift(old):
        return normalize(old + by * normalize(torch.ones_like(old)))

    return replace(images, **{name: shift(getattr(images, name)) for name in features})


def shuffled(count, seed):
    order = torch.randperm(count, generator=torch.Generator().manual_seed(seed))
    return encoded(count, seed).select(order.tolist())


@pytest.mark.parametrize("skips", [False, True])
@settings(max_examples=8)
@given(st.integers(0, 10**6), st.integers(150, 700), st.sampled_from([3, 32, 100]))
def test_each_change_is_flagged_once_and_soon_and_the_distance_returns(
    skips, seed, steady, batch_size
):
    stream, distances = new_stream("source", capacity=512, shortcut=Tuning() if skips else None), []
    # What the source cannot see is noticed later while only a sample reaches the extractor.
    features = ("generic_features", "source_features")[: 1 + skips]
    for step, (count, by) in enumerate([(steady, 0), (400, 0.5), (400, 0)]):
        answer(stream, shifted(shuffled(count, seed + step), by, features), batch_size)
        distances.append(stream.describe().signals.drift.distance)
    first, second = stream.describe().signals.drift.change_points
    assert 0 < first - steady <= 200
    assert 0 < second - steady - 400 <= 200
    assert distances[1] > 2 * max(distances[0], distances[2])


def test_a_steady_stream_raises_no_alarm_and_its_history_is_bounded():
    stream = new_stream("source", capacity=512)
    answer(stream, shuffled(10_000, seed=1), 32)
    assert stream.describe().signals.drift.changes == 0
    assert (len(stream.monitor.history), stream.monitor.history[-1].images) == (256, 9984)


def test_the_signals_describe_the_answers_that_were_given():
    stream, images = new_stream(), encoded(640)
    adapted, source = answer(stream, images, 32).argmax(1)[-256:], images.logits.argmax(1)[-256:]
    signals, truth = stream.describe().signals, torch.arange(640)[-256:] % 5

    def share(mask):
        return pytest.approx(float(mask.float().mean()), abs=1e-4)

    assert signals.changed_share == share(adapted != source)
    for each in signals.class_mix:
        assert each.source == share(source == each.class_index)
        assert each.adapted == share(adapted == each.class_index)
    turns = Counter(
        pair for pair in zip(source.tolist(), adapted.tolist(), strict=True) if len(set(pair)) == 2
    )
    top = signals.commonest_changes[0]
    assert round(256 * top.share) == turns[int(top.source), int(top.adapted)] == max(turns.values())
    for estimate, answers in zip(
        vars(signals.estimated_accuracy).values(), (source, adapted), strict=True
    ):
        assert estimate.accuracy == pytest.approx(float((answers == truth).float().mean()), abs=0.1)


def sure_and_wrong(count):
    """A camera that is wrong from the first day: the model calls everything class 0."""
    return replace(shifted(encoded(count), 0.5), logits=6 * torch.eye(5)[[0] * count])


@pytest.mark.parametrize("method", ["source", "knn"])
def test_the_models_own_confidence_is_no_basis_for_an_estimate(method):
    stream = new_stream(method)
    answer(stream, sure_and_wrong(200), 32)
    signals = stream.describe().signals
    assert (signals.estimated_accuracy, signals.drift.from_reference) == (None, None)
    assert "give a reference" in signals.no_estimate_reason


@pytest.mark.parametrize("count", [1, 64, 300])
def test_a_reference_shows_a_bad_first_day(count):
    stream = new_stream("source", reference=as_reference(list(range(200))))
    answer(stream, sure_and_wrong(count), 32)
    info = stream.describe()
    estimate = info.signals.estimated_accuracy.source
    if count > 1:
        assert estimate.accuracy == pytest.approx(0.2, abs=min(0.05, estimate.error))
        assert (info.status, info.signals.drift.kind) == ("shifted", "images")
        assert "differ from the reference" in info.reason


@pytest.mark.parametrize("size", [20, 200])
@pytest.mark.parametrize(
    ("step", "status", "kind"), [(1, "unchanged", "none"), (5, "class_mix_changed", "class_mix")]
)
def test_a_change_of_class_mix_is_reported_as_that(size, step, status, kind):
    stream, images = new_stream("source", reference=as_reference(list(range(size)))), encoded(600)
    images = replace(images, logits=images.logits + 3 * torch.eye(5)[torch.arange(600) % 5])
    answer(stream, images.select(range(0, 600, step)), 32)
    assert (stream.describe().status, stream.describe().signals.drift.kind) == (status, kind)


def test_the_status_says_why_nothing_is_changed():
    stream, said = new_stream(), []
    one_class = encoded(600).select(range(0, 600, 5))
    for images in (one_class.select(range(8)), one_class, one_class, encoded(400, seed=1)):
        answer(stream, images, 32)
        said.append(stream.describe())
    assert [each.status for each in said] == ["warming_up", "unchanged", "repeating", "adapting"]
    assert "fewer than 56 images" in said[0].reason
    assert "clear clusters" in said[1].reason


def with_strangers(spread):
    """Every sixth image is of no class. The model leans a little to class 0 on those."""
    images, noise = encoded(480), torch.Generator().manual_seed(3)
    is_stranger = torch.arange(480) % 6 == 5
    elsewhere = torch.randn(64, generator=noise) + spread * torch.randn(80, 64, generator=noise)
    images.generic_features[is_stranger] = normalize(elsewhere)
    images.logits[is_stranger] = torch.eye(5)[0] + 0.3 * torch.randn(80, 5, generator=noise)
    return images, is_stranger


@pytest.mark.parametrize("spread", [0.8, 10], ids=["tight", "scattered"])
@pytest.mark.parametrize("reference", [None, as_reference(list(range(200)))])
def test_images_of_no_class_stand_out_and_do_not_become_sure(spread, reference):
    # Only the extractor can tell these strangers. test_shortcut.py has some that the source can.
    stream = new_stream(reference=reference, shortcut=None)
    images, is_stranger = with_strangers(spread)
    is_sure = answer(stream, images, 32).amax(1) > 0.8
    assert is_sure[is_stranger].float().mean() <= 0.1
    was_sure = images.logits.softmax(1).amax(1) > 0.8
    assert is_sure[~is_stranger].float().mean() > was_sure[~is_stranger].float().mean() + 0.05
    if spread < 1:
        assert (stream.bank.adapted_confidence[is_stranger] > 0.8).float().mean() > 0.3
    scores = stream.bank.unfamiliar
    assert measure_auroc(scores[is_stranger], scores[~is_stranger]) > (0.99 if reference else 0.8)


def test_one_label_of_no_class_marks_its_look_alikes():
    stream, (images, is_stranger) = new_stream(), with_strangers(0.4)
    answer(stream, images.select(range(400)), 32)
    later = images.select(range(400, 480))
    before = stream.answer(later, learn=False).unfamiliar
    stream.set_labels({images.ids[5]: OF_NO_CLASS})
    rise = stream.answer(later, learn=False).unfamiliar - before
    assert rise[is_stranger[400:]].min() > 0.1 > rise[~is_stranger[400:]].max()


@pytest.mark.parametrize("flicker", [0, 1e-3])
def test_a_frozen_camera_shows_as_repeats_until_it_moves_again(flicker):
    stream, frozen, shares = new_stream(), encoded(1, seed=7).select([0] * 96), []
    if flicker:
        noise = torch.randn(frozen.generic_features.shape, generator=torch.Generator())
        features = normalize(frozen.generic_features + flicker * noise)
        frozen = replace(frozen, ids=list(map(str, range(96))), generic_features=features)
    for images in (encoded(320), frozen, encoded(96, seed=8)):
        answer(stream, images, 32)
        shares.append(stream.describe().signals.repeated_share)
    assert shares == [0, 1, 0]


def test_a_label_does_not_flatter_the_accuracy_that_is_measured_on_it():
    stream, images = new_stream(), encoded(200)
    given_ = answer(stream, images).argmax(1).tolist()
    assert stream.describe().measured_accuracy is None
    stream.set_labels({images.ids[0]: given_[0], images.ids[1]: (given_[1] + 1) % 5})
    assert answer(stream, images).argmax(1)[1] != given_[1]
    stream.set_labels({images.ids[2]: given_[2], images.ids[3]: given_[3]})
    measured = stream.describe().measured_accuracy
    assert (measured.labels, measured.adapted) == (4, 0.75)


def test_an_image_that_is_posted_again_is_scored_by_its_first_answer():
    stream, images, truth = new_stream(), encoded(400), torch.arange(40) % 5
    first = answer(stream, images, batch_size=40).argmax(1)[:40]
    again = answer(stream, images.select(range(40))).argmax(1)
    stream.set_labels(dict(zip(images.ids, truth.tolist(), strict=False)))
    first, again = (float((each == truth).float().mean()) for each in (first, again))
    assert stream.describe().measured_accuracy.adapted == pytest.approx(first)
    assert again > first + 0.2


def test_the_map_keeps_classes_together():
    places = lay_out(encoded(200).generic_features)
    nearest = torch.cdist(places, places).fill_diagonal_(9).argmin(1)
    assert (nearest % 5 == torch.arange(200) % 5).float().mean() > 0.95
    for features in (torch.ones(1, 8), torch.ones(5, 8), torch.eye(3)):
        assert ((lay_out(features) >= 0) & (lay_out(features) <= 1)).all()


def test_streams_series_are_bounded_and_shown_to_their_owner_alone(tiny_flags):
    def name_streams(**headers):
        server.headers = headers
        metrics = server.read_metrics()
        assert metrics["acclimate_images_total",]
        return {key[1] for key in metrics if key[0] == "acclimate_stream_drift"}

    odd = 'a"b\\ {x="1"}'
    with serving(
        *tiny_flags, "--stream-series", 2, env={"ACCLIMATE_API_KEYS": "a:1,b:2"}
    ) as server:
        for key, name, count in (
            ("1", odd, 40),
            ("1", "c", 36),
            ("1", "d", 33),
            ("2", "e", 32),
            ("2", "f", 1),
        ):
            server.headers = {"authorization": f"Bearer {key}"}
            server.post("/predict", params={"stream": name}, files=files(*range(count)))
        assert name_streams() == name_streams(authorization="Bearer wrong") == set()
        assert name_streams(authorization="Bearer 2") == {"e"}
        assert name_streams(authorization="Bearer 1") == {odd, "c"}
        info = server.get("/streams/c").json()
        assert server.read_metrics()["acclimate_stream_status", info["reason"], info["status"], "c"]
        listed = server.get("/streams?search=D&limit=1").json()["streams"]
        assert [each["name"] for each in listed] == ["d"]
