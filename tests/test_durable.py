"""Streams across restarts and faults, on real stores."""

import json
import signal
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch

import acclimate
from acclimate.types import StreamKey
from acclimate_service.storage import Write, writer
from acclimate_service.storage.opening import open_store
from acclimate_service.storage.redis_store import RedisStore
from acclimate_service.storage.sqlite_store import SqliteStore
from benchmarks.faults.kills import kill_repeatedly
from benchmarks.harness import RedisServer, serving, wait_until
from tests.backends import read_parts
from tests.helpers import files, picture, pictures
from tests.toy import clustered


def test_a_restart_keeps_banks_labels_settings_weights_and_deletions(durable, adapter):
    def teach(adapter):
        adapter.configure(method="knn", learner="pstarc", guard=False, step_images=4)
        while (
            not adapter.describe().steps
            or adapter.manager.pool.streams["", "default"].learning.gathered
        ):
            (last,) = adapter.predict(picture(adapter.describe().images))
        adapter.feedback({last.id: "dog"})
        adapter.predict(picture(), stream="gone")
        adapter.forget("gone")

    teach(adapter)
    with durable() as first:
        teach(first)
    with durable() as second:
        assert second.streams() == adapter.streams()
        assert second.predict(pictures(*range(50, 70))) == adapter.predict(pictures(*range(50, 70)))
        assert second.describe().steps > 1


def test_a_restored_stream_goes_on_correcting_answers(durable, toy):
    steady, later = acclimate.Adapter(**toy, precision="fp32"), clustered(range(120, 132))
    with durable(**toy) as first:
        for each in (first, steady):
            each.predict(clustered(range(120)))
    with durable(**toy) as second:
        assert (answers := second.predict(later)) == steady.predict(later)
    assert any(each.changed for each in answers)


def test_new_defaults_reach_stored_streams_but_undo_no_choice_and_no_learning(durable):
    def settings(adapter, stream):
        adapter.predict(picture(), stream=stream)
        return adapter.describe(stream).method, adapter.describe(stream).learner

    with durable() as first:
        first.predict(picture(), stream="plain")
        first.configure("chosen", method="lame", learner="none")
    with durable(method="knn", learner="tent") as second:
        assert settings(second, "plain") == ("knn", "tent")
        assert settings(second, "chosen") == ("lame", "none")
    with durable() as third:
        assert settings(third, "plain") == ("consensus", "none")


def test_a_learner_follows_the_server_and_its_weights_outlast_any_other_option(durable):
    def look(adapter):
        (listed,) = adapter.streams()
        assert listed == adapter.describe()
        adapter.predict(picture())
        learning = adapter.manager.pool.streams["", "default"].learning
        info = adapter.describe()
        shown = info.learner, info.guard, info.step_images
        assert (listed.learner, listed.guard, listed.step_images) == shown
        return *shown, info.steps, learning and learning.learner.tensors()

    with durable(learner="tent", guard=False, step_images=4) as first:
        first.configure(learning_rate=0.01)
        first.predict(pictures(*range(12)))
        *_, steps, weights = look(first)
        assert steps > 1
    with durable() as second:
        assert look(second) == ("none", True, 32, 0, None)
    with durable(learner="bn", guard=False, step_images=2) as third:
        third.predict(pictures(*range(20, 30)))
        assert look(third)[3] > 1
    with durable(learner="tent", step_images=8) as fourth:
        *settings, kept = look(fourth)
        assert settings == ["tent", True, 8, steps]
        torch.testing.assert_close(kept, weights)
        assert fourth.describe().learning_rate == 0.01
        fourth.configure(learner="none")
    with durable() as fifth:
        assert fifth.configure(learner="bn").steps == fifth.configure(learner="tent").steps == 0


def test_idle_streams_leave_memory_and_come_back(durable, adapter, monkeypatch):
    with durable(stream_memory=1) as small:
        for number in range(80):
            small.predict(picture(number), stream=str(number))
            assert small.manager.pool.bytes_held <= 2**20
        assert len(small.manager.pool.streams) < len(small.streams()) == 80
        monkeypatch.setattr(writer, "IDLE_SECONDS", 0)
        wait_until(lambda: not small.manager.pool.streams)
        adapter.predict(picture(0))
        assert small.predict(picture(1), stream="0") == adapter.predict(picture(1))
        assert small.describe("0").bank_size == 2


def test_stored_streams_count_against_the_limit(durable):
    with durable() as first:
        first.predict(picture(), stream="a")
    with durable(max_streams=2) as second:
        second.predict(picture(), stream="b")
        with pytest.raises(acclimate.TooManyStreamsError):
            second.predict(picture(), stream="c")
        assert second.predict(picture(), stream="a")


def test_while_the_store_fails_predictions_go_on_and_it_catches_up(durable, backend, caplog):
    with durable() as earlier:
        earlier.predict(pictures(1, 2, 3), stream="asleep")
    with durable() as adapter:
        (first,) = adapter.predict(picture(1))
        with backend.broken():
            for stream in ("default", "new", "asleep"):
                assert len(adapter.predict(pictures(2, 3), stream=stream)) == 2
            wait_until(lambda: adapter.pool.health.is_failing)
            for change in (
                lambda: adapter.feedback({first.id: "cat"}),
                lambda: adapter.configure(method="knn"),
                adapter.forget,
            ):
                with pytest.raises(acclimate.StateError):
                    change()
            assert (adapter.describe().labels, adapter.describe().method) == (0, "consensus")
        wait_until(lambda: not (adapter.pool.health.is_failing or adapter.pool.count_unsaved()))
        assert "row/2" in read_parts(backend)
    assert "feedback is refused" in caplog.text
    with durable() as later:
        sizes = {each.name: (each.bank_size, each.labels) for each in later.streams()}
    assert sizes == {"default": (3, 0), "new": (2, 0), "asleep": (3, 0)}


def test_a_damaged_stream_is_answered_but_never_overwritten(durable, backend):
    with durable() as first:
        first.predict(pictures(1, 2))
    damaged = read_parts(backend) | {"row/1": b"rotten"}
    with closing(open_store(backend.address)) as store:
        store.acquire(StreamKey("", "default"), "vandal")
        store.write(
            StreamKey("", "default"),
            "vandal",
            Write(damaged, store.summarise(StreamKey("", "default"))),
        )
        store.renew("vandal", 0)
    with durable() as second:
        (prediction,) = second.predict(picture(3))
        with pytest.raises(acclimate.StateError, match="cannot be read"):
            second.feedback({prediction.id: "cat"})
    assert read_parts(backend) == damaged
    with durable() as third:
        third.forget()
        assert third.configure().bank_size == 0


def test_other_weights_are_refused_and_the_state_is_left(durable, backend, tiny):
    with durable() as first:
        first.predict(picture())
    before = read_parts(backend)
    module = first.manager.encoder.source.network.model
    module.fc.bias.data += 1e-3
    with pytest.raises(acclimate.StateError, match="other weights"), durable(model=module):
        pass
    assert read_parts(backend) == before


def recall(durable, *names):
    with durable(labels=names) as adapter:
        (prediction,) = adapter.predict(picture())
    return prediction.label if prediction.confidence == 1 else None


def test_labels_follow_their_names_when_the_list_is_reordered(durable):
    with durable(labels=["giraffe", "horse", "dog"]) as first:
        first.feedback({first.predict(picture())[0].id: "horse"})
    assert recall(durable, "horse", "dog", "giraffe") == "horse"
    assert recall(durable, "Dog", "Giraffe", "Horse") == "Horse"
    assert recall(durable, "a dog", "a giraffe", "a horse") == "a horse"


def test_labels_that_were_stored_without_names_are_never_misread(durable, monkeypatch):
    names = ["giraffe", "horse", "dog"]
    with monkeypatch.context() as patch:
        patch.setattr("acclimate.streams.stream.Stream._name_labels", lambda stream: {})
        for store in (RedisStore, SqliteStore):
            patch.setattr(store, "claim_class_names", lambda *_: "[]")
        with durable(labels=names) as first:
            (prediction,) = first.predict(picture())
            first.feedback({prediction.id: (given := names[prediction.class_index - 1])})
    assert recall(durable, "horse", "dog", "giraffe") is None
    assert recall(durable, *names) == given
    assert recall(durable, "horse", "dog", "giraffe") == given


def test_a_label_whose_name_has_gone_is_not_given_to_another_class(durable):
    with durable(labels=["giraffe", "horse", "dog"]) as first:
        first.feedback({first.predict(picture())[0].id: "horse"})
    with durable(labels=["zebra", "giraffe", "dog"]) as second:
        assert second.predict(picture())[0].confidence < 1
        with pytest.raises(acclimate.StateError, match="'horse'"):
            second.feedback({})
    with durable(labels=["horse", "giraffe", "dog"]) as third:
        assert third.predict(picture())[0].top[0] == acclimate.ClassScore("horse", 0, 1)


def test_one_server_at_a_time_writes_a_stream(durable):
    with durable() as second:
        with durable() as first:
            (prediction,) = first.predict(picture(1))
            first.feedback({prediction.id: "cat"})
            assert second.predict(pictures(1, 2, 3))[0].label == "cat"
            with pytest.raises(acclimate.StateError, match="Another server"):
                second.feedback({prediction.id: "dog"})
            first.predict(picture(4))
        wait_until(lambda: not second.pool.count_unsaved())
        info = second.feedback({prediction.id: "dog"})
    assert (info.bank_size, info.labels) == (2, 1)


@pytest.mark.parametrize("backend", ["redis"], indirect=True)
def test_a_redis_that_comes_back_empty_is_filled_again(durable, backend):
    with durable() as adapter, backend.connect() as redis:
        first, _ = adapter.predict(pictures(1, 2))
        adapter.feedback({first.id: "cat"})
        before = read_parts(backend)
        redis.flushall()
        wait_until(lambda: read_parts(backend).items() >= before.items())


@pytest.mark.parametrize("backend", ["redis"], indirect=True)
def test_a_label_that_waits_behind_a_failing_write_is_stored(durable, backend, monkeypatch):
    with durable() as adapter, backend.connect() as redis:
        (first,) = adapter.predict(picture(1))
        adapter.feedback({})
        write, writing = adapter.pool.store.write, threading.Event()

        def write_late(*arguments):
            writing.set()
            time.sleep(0.3)
            return write(*arguments)

        monkeypatch.setattr(adapter.pool.store, "write", write_late)
        redis.flushall()
        adapter.predict(picture(2))
        assert writing.wait(60)
        adapter.feedback({first.id: "cat"})
        assert {"row/0", "row/1"} < read_parts(backend).keys()


@pytest.mark.parametrize("backend", ["redis"], indirect=True)
def test_a_full_redis_refuses_feedback_and_lets_streams_be_deleted(durable, backend):
    with durable() as first:
        first.predict(picture(), stream="old")
        (prediction,) = first.predict(picture())
    with backend.connect() as redis:
        redis.config_set("maxmemory", 1)
        with durable() as second:
            second.forget("old")
            with pytest.raises(acclimate.StateError, match="memory"):
                second.feedback({prediction.id: "cat"})
            redis.config_set("maxmemory", 0)
    assert (read_parts(backend, "old"), "row/0" in read_parts(backend)) == ({}, True)


def test_a_sparse_stream_keeps_the_images_of_its_next_step(durable, monkeypatch):
    monkeypatch.setattr(writer, "IDLE_SECONDS", 0)
    with durable() as adapter:
        adapter.configure(learner="bn", step_images=4)
        for seed in range(4):
            adapter.predict(picture(seed))
            adapter.predict(picture(), stream="plain")
            wait_until(lambda: StreamKey("", "plain") not in adapter.manager.pool.streams)
        assert adapter.describe().steps == 1


@pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
def test_a_full_database_refuses_feedback_and_loses_nothing(durable, backend):
    with durable() as adapter:
        (first,) = adapter.predict(picture())
        adapter.feedback({})
        adapter.pool.store._file._database.execute("PRAGMA max_page_count = 1")
        adapter.predict(pictures(*range(1, 100)))
        with pytest.raises(acclimate.StateError, match="full"):
            adapter.feedback({first.id: "cat"})
        adapter.pool.store._file._database.execute("PRAGMA max_page_count = 100000")
    with closing(sqlite3.connect(f"{backend.address}/streams.sqlite")) as database:
        assert database.execute("PRAGMA integrity_check").fetchone() == ("ok",)
    assert "row/99" in read_parts(backend)


def test_a_graceful_stop_finishes_its_requests_into_the_default_state_folder(tiny_flags, tmp_path):
    home = {"ACCLIMATE_STATE": "", "XDG_STATE_HOME": str(tmp_path)}
    with serving(*tiny_flags, env=home) as server, ThreadPoolExecutor() as pool:
        assert str(tmp_path) in server.banner
        reply = pool.submit(server.post, "/predict", files=files(*range(400)))
        wait_until(lambda: server.read_metrics()["acclimate_queue_depth",] or reply.done())
        server.process.send_signal(signal.SIGTERM)
        assert (reply.result().status_code, server.process.wait()) == (200, 0)
    with serving(*tiny_flags, env=home) as server:
        assert server.get("/streams/default").json()["bank_size"] == 400


def test_kill_9_loses_no_acknowledged_label_and_no_older_image(tiny_flags, backend):
    tally = kill_repeatedly([*tiny_flags, "--state", backend.address], kills=2)
    assert tally["feedback 200"] > 0
    assert tally["labels lost"] == tally["unreadable streams"] == 0
    assert tally["images older than 5 s"] > tally["images lost though older than 5 s"] == 0


def test_an_outage_shows_in_the_metrics_the_log_and_a_503(tiny_flags, tmp_path):
    with (
        RedisServer(tmp_path) as redis,
        (tmp_path / "log").open("w") as log,
        serving(*tiny_flags, "--state", redis.address, log=log) as server,
    ):
        (prediction,) = server.post("/predict", files=files(1)).json()["predictions"]
        feedback = {"labels": [{"id": prediction["id"], "label": "cat"}]}
        with redis.broken():
            wait_until(lambda: server.read_metrics()["acclimate_store_failing",])
            refusal = server.post("/feedback", json=feedback)
            assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
            assert server.post("/predict", files=files(2)).is_success
            assert server.get("/health/ready").is_success
        wait_until(lambda: not server.read_metrics()["acclimate_store_failing",])
        assert server.post("/feedback", json=feedback).json()["bank_size"] == 2
    lines = (tmp_path / "log").read_text()
    assert "error" in [json.loads(line)["level"] for line in lines.splitlines()]
    assert "hunter2" not in lines + server.banner + refusal.text
