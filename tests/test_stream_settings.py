"""What a user can tell a stream: classes, priors and costs; and frozen, learn and copy_of."""

import re
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import acclimate
from acclimate.streams.journal import Journal
from benchmarks.harness import serving
from tests.helpers import CLASSES, answer, encoded, new_stream, with_crops
from tests.test_ensemble import as_reference, module, start, tinted  # noqa: F401
from tests.toy import clustered

NAMES = list("abcde")


def named_stream(method="consensus", **settings):
    return new_stream(method, class_names=NAMES, **settings)


def accuracy(classes, truth):
    return float((classes == truth).float().mean())


def two_of_five():
    """Classes b and d, under a source that leans to a, and then to b."""
    positions = [at for at in range(1000) if at % 5 in (1, 3)]
    images = encoded(1000).select(positions)
    images = replace(images, logits=images.logits + torch.tensor([3.0, 1.5, 0, 0, 0]))
    return images, torch.tensor(positions) % 5


@pytest.mark.parametrize("reference", [None, as_reference(list(range(200)))])
def test_adaptation_within_the_classes_beats_the_mask(reference):
    (images, truth), scores = two_of_five(), {}
    for method in ("source", "consensus"):
        stream = named_stream(method, reference=reference)
        stream.configure({"classes": ["D", 1]})
        answers = answer(stream, images, 32)
        assert not answers[:, [0, 2, 4]].any()
        scores[method] = accuracy(answers.argmax(1), truth)
    by_hand = accuracy(1 + 2 * images.logits[:, [1, 3]].argmax(1), truth)
    assert scores["consensus"] > scores["source"] + 0.1 == by_hand + 0.1


@pytest.mark.parametrize("method", acclimate.options.METHODS)
@torch.no_grad()
def test_classes_can_change_in_a_stream_with_labels_and_a_learner(method):
    stream, images = named_stream(method, learner="tent", guard=False), with_crops(encoded(288))
    answer(stream, images.select(range(96)), 32)
    stream.set_labels({images.ids[at]: at % 5 for at in range(5)})
    stream.configure({"classes": ["a", "b", "c"]})
    assert set(answer(stream, images.select(range(192)), 32).argmax(1).tolist()) <= {0, 1, 2}
    stream.configure({"classes": "default"})
    assert answer(stream, images.select(range(192, 288)), 32)[:, 4].any()


def test_priors_move_an_even_model_and_leave_one_that_has_them():
    positions = [at for at in range(2000) if at % 5 == 0 or at % 50 in (1, 12, 23, 34)]
    images, truth = encoded(2000).select(positions), torch.tensor(positions) % 5
    shares = truth.bincount() / len(truth)

    def score(logits, **settings):
        stream = named_stream("source")
        stream.configure(settings)
        return accuracy(answer(stream, replace(images, logits=logits), 32).argmax(1), truth)

    priors = {"a": float(shares[0])}
    assert score(images.logits, priors=priors) > score(images.logits) + 0.1
    knowing = images.logits + shares.log()
    assert score(knowing, priors=priors) > score(knowing + shares.log())


def test_estimates_allow_for_the_classes():
    images, truth = two_of_five()
    # To the probe, these look more like class a than like their own.
    features = images.generic_features + 1.3 * encoded(1000).generic_features[::5].mean(0)
    images = replace(images, generic_features=torch.nn.functional.normalize(features))
    stream = named_stream("source", reference=as_reference(list(range(200))))
    stream.configure({"classes": ["b", "d"]})
    served = accuracy(answer(stream, images, 32).argmax(1), truth)
    estimate = stream.describe().signals.estimated_accuracy.adapted
    assert estimate.accuracy == pytest.approx(served, abs=0.1)


def test_a_limit_on_confidence_changes_no_answer_under_costs(monkeypatch):
    def play():
        (stream := named_stream()).configure({"costs": {"a": 20}})
        return [stream.answer(encoded(320).select(range(at, at + 32))) for at in range(0, 320, 32)]

    monkeypatch.setattr("acclimate.streams.stream.find_limit", lambda own, doubt: 0 * own + 1)
    free = play()[-1]
    monkeypatch.setattr("acclimate.streams.stream.find_limit", lambda own, doubt: 0 * own + 0.5)
    limited = play()[-1]
    assert limited.probabilities.max() < 0.51 < free.probabilities.max()
    assert limited.classes.equal(free.classes)
    assert len(free.classes.unique()) == 5


def test_an_index_is_no_name_in_the_client(tiny_flags, tmp_path):
    (labels := tmp_path / "labels.json").write_text('["1", "2", "3"]')
    with (
        serving(*tiny_flags, "--labels", labels) as server,
        acclimate.Client(str(server.base_url)) as client,
    ):
        info = client.configure(classes=range(2), costs={1: 9, "1": 3})
    assert (info.classes, info.costs) == (["1", "2"], {"2": 9, "1": 3})


def test_classes_that_share_a_name_are_described_by_index():
    (stream := new_stream(class_names=["crane", "cat", "crane"])).configure({"costs": {1: 2, 2: 3}})
    assert stream.describe().costs == {"cat": 2, "2": 3}


def test_costs_choose_the_answer_and_leave_the_confidences(toy):
    adapter, images = acclimate.Adapter(**toy, precision="fp32"), clustered(range(48))
    plain = adapter.predict(images)
    adapter.configure("costly", costs={CLASSES[2]: 5})
    costly = adapter.predict(images, stream="costly")
    for old, new in zip(plain, costly, strict=True):
        best = max(old.top, key=lambda s: s.confidence * (5 if s.class_index == 2 else 1))
        assert (new.adapted, new.top[0], new.source) == (best, best, old.source)
    assert adapter.describe("costly").changed == sum(each.changed for each in costly) > 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"classes": ["cat", "dgo"]}, "In classes, 'dgo' is not one"),
        ({"classes": ["cat"]}, "classes must name at least two"),
        ({"classes": "cat"}, "classes must be a list"),
        ({"classes": [True, False]}, "classes takes class names"),
        ({"priors": {"cat": -1}}, "In priors, 'cat' must have a number"),
        ({"priors": {"cat": 0.5, "dog": 0.5}}, "priors leaves no share for 'crème brûlée'"),
        ({"priors": {"2": 0.5}, "classes": [0, 1]}, "which is not in classes"),
        ({"costs": {"cat": float("nan")}}, "In costs, 'cat' must have a number"),
        ({"costs": {"cat": 2, "CAT": 3}}, "costs names 'cat' twice"),
        ({"costs": [1, 2, 3]}, "costs must give class names"),
        ({"frozen": "yes"}, "frozen must be True or False"),
        ({"copy_of": "nobody"}, "copy_of names 'nobody'"),
        ({"copy_of": "new"}, "copy_of must name another"),
    ],
)
def test_a_bad_value_is_refused_by_name(adapter, server, changes, message):
    with pytest.raises(acclimate.AcclimateError, match=re.escape(message)):
        adapter.configure("new", **changes)
    assert not adapter.streams()
    with acclimate.Client(str(server.base_url)) as client:
        with pytest.raises(acclimate.RequestError, match=next(iter(changes))) as refusal:
            client.configure("new", **changes)
        assert refusal.value.status in (400, 422)
        assert not client.streams("new")


@settings(max_examples=10)
@given(st.integers(0, 300), st.sampled_from(sorted(acclimate.options.METHODS)), st.booleans())
def test_an_answer_without_learning_leaves_no_trace(count, method, has_labels):
    stream, twin, images = (
        named_stream(method, capacity=256),
        named_stream(method, capacity=256),
        encoded(400),
    )
    for each in (stream, twin) if count else ():
        answer(each, images.select(range(count)), 32)
        each.set_labels({images.ids[count - 1]: 0} if has_labels else {})
    stream.answer(encoded(100, seed=1), explain=True, learn=False)
    assert stream.describe() == twin.describe()
    later = images.select(range(300, 400))
    assert answer(stream, later, 32).equal(answer(twin, later, 32))


def test_a_frozen_stream_gives_the_same_adapted_answers_and_still_watches():
    stream, probe = named_stream(capacity=512), encoded(50, seed=1)
    answer(stream, encoded(320), 32)
    stream.configure({"frozen": True})
    before = answer(stream, probe)
    truth = torch.arange(50) % 5
    assert accuracy(before.argmax(1), truth) > accuracy(probe.logits.argmax(1), truth) + 0.2
    other = encoded(640, seed=2)
    answer(stream, replace(other, generic_features=other.generic_features.flip(1)), 32)
    stream.set_labels({other.ids[-1]: 0})
    restored = Journal.restore(
        named_stream(), Journal(stream).collect(bulk=False), "cpu", {}
    ).stream
    for each in (stream, restored):
        torch.testing.assert_close(answer(each, probe, 7), before, atol=1e-4, rtol=0)
    info = restored.describe()
    assert (info.status, info.bank_size, info.labels) == ("frozen", 320, 1)
    assert info.signals.drift.changes
    with pytest.raises(acclimate.SettingError, match="set frozen to false to change method"):
        stream.configure({"method": "knn"})
    stream.configure({"frozen": False})
    assert stream.describe().bank_size == 512


@pytest.mark.parametrize("learner", ["none", "tent"])
def test_a_frozen_stream_keeps_its_statistics_and_weights(start, learner):  # noqa: F811
    adapter, probe = start(learner=learner, guard=False), tinted(range(300, 330))
    for at in range(0, 128, 32):
        adapter.predict(tinted(range(at, at + 32)))
    expected = adapter.predict(probe, learn=False)
    assert [each.class_index for each in expected] == [seed % 3 for seed in range(30)]
    assert any(each.changed for each in expected)
    steps = adapter.configure(frozen=True).steps
    adapter.predict(clustered(range(0, 450, 3)))
    assert adapter.predict(probe) == expected
    assert adapter.describe().steps == steps
    assert ("guard" in adapter.describe().overrides) == (learner != "none")


def test_a_refused_copy_leaves_no_weights(start):  # noqa: F811
    adapter = start(learner="tent", guard=False)
    adapter.predict(tinted(range(128)), stream="old")
    assert adapter.describe("old").steps > adapter.configure("new").steps
    with pytest.raises(acclimate.SettingError, match="classes"):
        adapter.configure("new", copy_of="old", classes=[0])
    assert adapter.describe("new").steps == 0


def test_settings_and_copies_are_stored(durable, toy):
    probe = clustered(range(300, 330))
    with durable(**toy) as adapter:
        old = adapter.predict(clustered(range(160)), stream="old")
        adapter.feedback({old[0].id: 0}, stream="old")
        adapter.configure("old", costs={"dog": 1.5}, priors={"cat": 0.3}, classes=CLASSES)
    with durable(**toy) as adapter:
        for _ in range(2):
            copy = adapter.configure("new", copy_of="old", frozen=True)
        assert (copy.images, copy.bank_size, copy.measured_accuracy) == (0, 160, None)
        expected = adapter.predict(probe, stream="old", learn=False)
    with durable(**toy) as adapter:
        assert adapter.predict(probe, stream="new") == expected
        assert any(each.changed for each in expected)
        info = adapter.describe("new")
        assert (info.costs, info.priors, info.classes) == ({"Dog": 1.5}, {"cat": 0.3}, CLASSES)
        assert (info.frozen, info.copy_of, info.signals.window) == (True, "old", 30)
        assert adapter.describe("old").images == 160
        with pytest.raises(acclimate.SettingError, match="would overwrite"):
            adapter.configure("old", copy_of="new")


def test_settings_follow_their_classes_names():
    stream = named_stream()
    stream.configure({"classes": ["a", "b"], "costs": {"a": 3}})
    reopened = new_stream(class_names=NAMES[::-1])
    reopened.load_state_dict(stream.state_dict())
    assert (reopened.describe().classes, reopened.describe().costs) == (["b", "a"], {"a": 3})


def test_all_of_it_works_over_http_and_one_key_cannot_copy_anothers_stream(toy):
    flags = ["--model", toy["model"], "--generic", toy["generic"], "--precision", "fp32"]
    with serving(*flags, env={"ACCLIMATE_API_KEYS": "a:1,b:2"}) as server:
        client, other = (acclimate.Client(str(server.base_url), api_key=key) for key in "12")
        with client, other:
            client.predict(clustered([0]), stream="never", learn=False)
            client.predict(clustered(range(128)), stream="old")
            info = client.configure("new", copy_of="old", classes={"cat", "dog"}, frozen=True)
            assert (info.classes, info.bank_size) == (CLASSES[:2], 128)
            answers = client.predict(clustered(range(200, 230)), stream="new")
            assert {each.label for each in answers} == set(CLASSES[:2])
            assert [each.name for each in client.streams()] == ["new", "old"]
            with pytest.raises(acclimate.RequestError, match="which is no stream"):
                other.configure("mine", copy_of="old")
