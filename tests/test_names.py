"""Callers' own names for images, labels that come late, erasure, and the log of predictions."""

import base64
import csv
import json
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import acclimate
from acclimate.bank import answer_log
from acclimate.streams.journal import Journal
from acclimate_service import cli
from benchmarks.harness import wait_until
from tests.helpers import CLASSES, answer, encoded, files, new_stream, picture, pictures, saved
from tests.toy import clustered


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(answer_log, "_ENTRIES_A_BLOCK", 16)


def test_names_come_from_the_caller_or_the_file(server, adapter, tmp_path):
    def post(**body):
        reply = server.post("/predict?stream=names", **body)
        return [each.get("name") for each in reply.json()["predictions"]]

    picture(1).save(path := tmp_path / "für.png")
    assert post(files=files(1, 2)) == ["1.png", "2.png"]
    assert post(files=files(1, 2), data={"names": ["a/b", "[x]"]}) == ["a/b", "[x]"]
    assert post(files=files(1, 2), data={"names": '["=1", null]'}) == ["=1", None]
    text = base64.b64encode(saved(picture())).decode()
    assert post(json={"images": [text], "names": [17]}) == ["17"]
    refusal = server.post("/predict", files=files(1, 2), data={"names": "one"})
    assert "names has 1 items, for 2 images" in refusal.json()["detail"]
    with acclimate.Client(str(server.base_url), batch_size=1) as client:
        for each in (client, adapter):
            found = each.predict([path, picture(2)], stream="names", top_k=2)
            assert [one.name for one in found] == ["für.png", None]
            assert [len(found[0].source.top), found[0].adapted.top] == [2, found[0].top]
            found = each.predict(iter(pictures(1, 2)), stream="names", names=["x", "y"])
            assert [one.name for one in found] == ["x", "y"]


def test_labels_are_given_listed_and_exported_by_name(server, tmp_path):
    url, stream = str(server.base_url), {"stream": "listed"}
    with acclimate.Client(url) as client:
        found = client.predict(pictures(1, 2, 3, 4), names=["=a", "b/..", "same", "same"], **stream)
        given = [{"name": "=a", "label": "DOG"}, {"id": found[1].id, "label": "unknown"}]
        assert server.post("/feedback", params=stream, json={"labels": given}).is_success
        listed = server.get("/feedback", params=stream).json()
        assert listed["labels"] == [
            {"id": found[0].id, "name": "=a", "label": "Dog"},
            {"id": found[1].id, "name": "b/..", "label": "unknown"},
        ]
        assert server.post("/feedback", params=stream, json=listed).json()["labels"] == 2
        with pytest.raises(acclimate.RequestError, match="2 different images"):
            client.feedback({"same": "cat"}, **stream)
        out = tmp_path / "labels.csv"
        CliRunner().invoke(
            cli.acclimate, ["labels", "--url", url, "--stream", "listed", "--out", out]
        )
        rows = csv.DictReader(out.read_text("utf-8-sig").splitlines())
        assert [row["name"] for row in rows] == ["'=a", "b/.."]
        client.erase("b/..", **stream)
        assert [each.name for each in client.labels("listed")] == ["=a"]
        assert server.delete(f"/images/{found[1].id}", params=stream).status_code == 404


@pytest.mark.usefixtures("small_blocks")
def test_a_late_label_counts_and_is_stored(durable, toy):
    with durable(**toy, bank_capacity=64) as adapter:
        first = adapter.predict(clustered(range(240)), names=range(240))
        bank = adapter.manager.pool.streams["", "default"].bank
        gone = [at for at, each in enumerate(first) if each.id not in bank]
    with durable(**toy, bank_capacity=64) as adapter:
        info = adapter.feedback({str(at): at % 3 for at in gone})
    right = [
        sum(vars(first[at])[side].class_index == at % 3 for at in gone)
        for side in ("source", "adapted")
    ]
    measured = info.measured_accuracy
    assert info.labels == measured.labels == len(gone) > 150
    assert [measured.source, measured.adapted] == pytest.approx(
        [n / len(gone) for n in right], abs=1e-4
    )
    with durable(**toy, labels=CLASSES[::-1]) as adapter:
        assert [(e.name, e.label) for e in adapter.labels()] == [
            (str(at), CLASSES[at % 3]) for at in gone
        ]
        assert adapter.feedback({first[gone[0]].id: None}).labels == len(gone) - 1


def test_late_labels_can_show_harm():
    stream, images = new_stream(capacity=256), encoded(900)
    answer(stream, images, 32)
    own = dict(zip(images.ids, images.logits.argmax(1).tolist(), strict=True))
    stream.set_labels({id_: own[id_] for id_ in images.ids[100:300] if id_ not in stream.bank})
    assert stream.describe().status == "harm"


@pytest.mark.usefixtures("small_blocks")
def test_the_log_of_answers_is_bounded(toy):
    adapter = acclimate.Adapter(**toy, precision="fp32", bank_capacity=8, answers_kept=32)
    adapter.predict(pictures(*range(100)), names=range(100))
    assert adapter.feedback({"70": 0}).labels == 1
    with pytest.raises(acclimate.FeedbackError, match="'10'"):
        adapter.feedback({"10": 0, "71": 0})
    adapter.predict(pictures(*range(100, 200)))
    assert [each.name for each in adapter.labels()] == ["70"]


@settings(max_examples=12)
@given(st.integers(1, 150), st.lists(st.integers(0, 149), max_size=4), st.booleans())
def test_a_stream_goes_on_after_any_erasure_and_its_store_follows(count, erased, is_frozen):
    stream, images = new_stream(capacity=128), encoded(count)
    answer(stream, images, 32)
    stream.configure({"frozen": is_frozen})
    journal = Journal(stream)
    parts = journal.collect(bulk=True, final=True)
    for id_ in {images.ids[at % count] for at in erased}:
        stream.erase(id_)
        parts = {n: each for n, each in (parts | journal.collect(bulk=False)).items() if each}
        assert not any(f'"{id_}"'.encode() in content for content in parts.values())
    restored, later = Journal.restore(new_stream(), parts, "cpu", {}).stream, encoded(40, seed=1)
    assert restored.bank.ids == stream.bank.ids
    torch.testing.assert_close(
        answer(restored, later, 32), answer(stream, later, 32), atol=1e-4, rtol=0
    )


def test_an_erased_image_leaves_the_disk(durable, backend, toy, tmp_path):
    def find_traces():
        on_disk = [path for path in Path(tmp_path).rglob("*") if path.is_file()]
        return [trace for trace in traces if any(trace in read(path) for path in on_disk)]

    def read(path):
        try:
            return path.read_bytes()
        except FileNotFoundError:
            return b""

    with durable(**toy) as adapter:
        (secret,) = adapter.predict(clustered([999]), names=["patient-4711"])
        for start in range(0, 96, 8):
            others = adapter.predict(clustered(range(start, start + 8)))
            adapter.feedback({secret.id: start % 3, others[0].id: 0})
        features = adapter.manager.pool.streams["", "default"].bank.generic_features[0]
        traces = [secret.id.encode(), b"patient-4711", features[:8].numpy().tobytes()]
        assert find_traces() == traces
        adapter.erase("patient-4711")
        wait_until(lambda: not find_traces(), 20)
    with durable(**toy) as adapter:
        assert (adapter.describe().bank_size, len(adapter.labels())) == (96, 12)


def test_the_prediction_log_has_both_answers_and_can_be_rotated(toy, tmp_path):
    adapter = acclimate.Adapter(**toy, precision="fp32", prediction_log=(log := tmp_path / "log"))
    adapter.predict(clustered([500]))
    log.rename(tmp_path / "log.1")
    found = adapter.predict(
        clustered(range(128)), stream="a", names=[f"n\n{at}" for at in range(128)]
    )
    lines = list(map(json.loads, log.read_text().splitlines()))
    assert any(each.changed for each in found)
    assert [(e["name"], e["source"]["label"], e["adapted"]["label"]) for e in lines] == [
        (each.name, each.source.label, each.adapted.label) for each in found
    ]
    assert (lines[0]["stream"], lines[0]["fingerprint"]) == ("a", adapter.model().fingerprint)
    with pytest.raises(acclimate.SettingError, match="Cannot write the prediction log"):
        acclimate.Adapter(**toy, prediction_log=tmp_path / "none/log")
