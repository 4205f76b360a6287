"""What labels prove: the gain, its interval, and harm."""

import random
from dataclasses import replace

import pytest
import torch

import acclimate
from acclimate.bank import OF_NO_CLASS
from acclimate.signals.confidence_sequence import bound_mean
from benchmarks.harness import serving
from tests.helpers import CLASSES, answer, encoded, new_stream
from tests.toy import clustered

IMAGES, TRUTH = encoded(600), torch.arange(600) % 5


def label(stream, rows, truth=TRUTH):
    ids = [stream.bank.ids[row] for row in rows]
    stream.set_labels({id_: int(truth[IMAGES.ids.index(id_)]) for id_ in ids})
    return stream.describe()


@pytest.fixture
def played():
    """A stream, its answers and its true gain."""
    stream = new_stream(class_names=list("abcde"))
    given = answer(stream, IMAGES, 32).argmax(1)
    gain = (given == TRUTH).float().mean() - (IMAGES.logits.argmax(1) == TRUTH).float().mean()
    return stream, given, float(gain)


@pytest.mark.parametrize("chances", [(0.5, 0, 0.5), (0.1, 0.2, 0.7), (0.03, 0.9, 0.07)])
def test_the_interval_holds_at_every_look(chances):
    rng, mean, misses = random.Random(0), chances[2] - chances[0], 0
    for _ in range(60):
        draws = torch.tensor(rng.choices([-1, 0, 1], chances, k=200))
        bounds = [bound_mean(draws[:count]) for count in range(0, 201, 10)]
        misses += any(not low <= mean <= high for low, high in bounds)
        assert bounds[-1][1] - bounds[-1][0] < 0.55
    assert misses <= 4


def test_thirty_audit_labels_prove_a_gain(played):
    stream, given, gain = played
    rows = stream.draw_audit(30)
    assert len(set(rows)) == 30
    assert (given != IMAGES.logits.argmax(1))[rows].all()
    assert stream.draw_audit(15) == rows[:15] != sorted(rows)[:15]
    measured = label(stream, rows).measured_accuracy.gain
    assert 0 < measured.low < round(gain, 4) <= measured.high
    assert measured.audit_labels == 30
    assert not set(stream.draw_audit(30)) & set(rows)


def test_with_every_label_the_figures_are_exact(played):
    stream, given, gain = played
    measured = label(stream, range(600)).measured_accuracy
    assert [measured.gain.low, measured.gain.high] == pytest.approx([gain] * 2, abs=1e-4)
    assert len(measured.classes) == 5
    for each in measured.classes:
        new, old = (
            c[each.class_index :: 5] == each.class_index for c in (given, IMAGES.logits.argmax(1))
        )
        assert (each.fixed, each.broken) == ((new & ~old).sum(), (old & ~new).sum())
        assert each.adapted == pytest.approx(float(new.float().mean()), abs=1e-4)


def test_corrections_alone_prove_neither_gain_nor_harm():
    stream, truth = new_stream(), TRUTH.clone()
    given, source = answer(stream, IMAGES, 32).argmax(1), IMAGES.logits.argmax(1)
    spoilt = (given != source).nonzero().flatten()[::8]
    truth[spoilt] = source[spoilt]
    info = label(stream, (given != truth).nonzero().flatten().tolist(), truth)
    assert info.measured_accuracy.adapted == 0 < info.measured_accuracy.source
    assert info.measured_accuracy.gain.low < 0 < info.measured_accuracy.gain.high
    assert info.status == "adapting"
    assert abs(info.measured_accuracy.gain.value) < 0.2

    gain = float((given == truth).float().mean() - (source == truth).float().mean())
    for row in stream.draw_audit(30):
        info = label(stream, [row], truth)
        assert info.measured_accuracy.gain.low < round(gain, 4) <= info.measured_accuracy.gain.high
        assert info.status == "adapting"


def test_an_audit_that_lacks_an_early_label_still_counts_and_says_how_old_it_is(played):
    stream, _, gain = played
    rows = stream.draw_audit(40)
    answer(stream, encoded(64, seed=1), 32)
    measured = label(stream, rows[1:]).measured_accuracy.gain
    assert (measured.audit_labels, measured.images_since_audit) == (39, 64)
    assert 0 < measured.low < gain


@pytest.mark.parametrize("costs", ["default", {"a": 1.5}])
def test_harm_needs_more_than_a_few_errors_even_if_all_changes_are_labelled(costs):
    stream, source = new_stream("source", class_names=list("abcde")), IMAGES.logits.argmax(1)
    stream.configure({"classes": list("abcd"), "costs": costs})
    changed, statuses = (source == 4).nonzero().flatten().tolist()[:20], []
    for at in changed:
        stream.answer(IMAGES.select([at]))
        statuses.append(label(stream, [len(statuses)], source).status)
    assert "harm" not in statuses[:4]
    assert statuses[-1] == "harm"

    (copy := new_stream(class_names=list("abcde"))).copy_from("first", stream.copy_state())
    assert (copy.describe().status, copy.describe().own_shadow) == ("harm", True)


def test_a_fair_sample_of_the_users_own_can_show_harm(played):
    assert label(played[0], range(300, 360), IMAGES.logits.argmax(1)).status == "harm"


def test_harm_is_judged_by_the_costs():
    stream = new_stream("source", class_names=list("abcde"))
    stream.configure({"costs": {"a": 30}})
    answer(stream, IMAGES, 32)
    info = label(stream, range(600))
    assert info.measured_accuracy.gain.high < 0
    assert info.status != "harm"


def test_a_class_that_loses_is_named():
    stream = new_stream("source", class_names=list("abcde"))
    stream.configure({"classes": list("abcd")})
    answer(stream, IMAGES, 32)
    info = label(stream, range(4, 60, 5))
    assert info.measured_accuracy.classes[0].fixed == 0
    assert "misses 'e' more often" in info.reason


def test_a_drawn_image_waits_for_its_label_until_it_is_let_go():
    stream = new_stream(capacity=256)
    answer(stream, IMAGES.select(range(300)), 32)
    first, second, *_ = ids = [stream.bank.ids[row] for row in stream.draw_audit(100)]
    assert len(ids) == 32
    answer(stream, encoded(900, seed=1), 32)
    stream.set_labels({first: OF_NO_CLASS, second: None})
    assert {stream.bank.ids[row] for row in stream.draw_audit(30)} == set(ids[2:])


def test_harm_puts_a_stream_back_until_the_user_overrules_it(durable, toy):
    with durable(**toy) as adapter:
        own = {p.id: p.source.label for p in adapter.predict(clustered(range(200)))}
        ids = adapter.suggest(20, purpose="audit")
    with durable(**toy) as adapter:
        info = adapter.feedback({id_: own[id_] for id_ in ids})
        assert (info.status, info.shadow) == ("harm", True)
        assert info.reason.startswith("Of 20 labelled changes, 20 made an error and 0 fixed one")
    with durable(**toy) as adapter:
        adapter.set_shadow(False)
        assert replace(adapter.describe(), signals=None) == replace(info, signals=None)
        later = adapter.predict(clustered(range(200, 260)))
        assert all(each.label == each.source.label for each in later)
        adapter.configure(shadow=False)
        info = adapter.feedback({later[0].id: "Unknown"})
        assert (info.shadow, info.labels) == (False, 21)
        assert info.status != "harm"


def test_harm_shows_in_the_metrics(toy):
    flags = ["--model", toy["model"], "--generic", toy["generic"], "--precision", "fp32"]
    with serving(*flags) as server, acclimate.Client(str(server.base_url)) as client:
        own = {p.id: p.source.label for p in client.predict(clustered(range(200)))}
        assert server.read_metrics()["acclimate_harmed_streams",] == 0
        info = client.feedback({id_: own[id_] for id_ in client.suggest(20, purpose="audit")})
        series = server.read_metrics()
        assert server.get("/feedback/suggestions?purpose=fun").status_code in (400, 422)
    assert series["acclimate_harmed_streams",] == 1
    assert series["acclimate_stream_status", info.reason, "harm", "default"] == 1
    assert (
        series["acclimate_stream_gain", "high", "default"] == info.measured_accuracy.gain.high < 0
    )
    worst = info.measured_accuracy.classes[0].label
    assert worst in CLASSES
    assert series["acclimate_stream_measured_recall", "source", worst, "default"] == 1
