"""Stores that evict, rot, fill up or stay down."""

import contextlib
import shutil
import sqlite3
import subprocess
import time
from contextlib import closing
from pathlib import Path

import pytest

import acclimate
from acclimate.types import StreamKey
from acclimate_service.storage import OutOfStepError, Write, redis_store
from acclimate_service.storage.opening import open_store
from benchmarks.harness import keep_streams, serving, wait_until
from tests.backends import read_parts
from tests.helpers import files, picture, pictures

only_redis = pytest.mark.parametrize("backend", ["redis"], indirect=True)
only_sqlite = pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
KEY, PARTS, PAGE = StreamKey("", "default"), 'acclimate:parts:["", "default"]', 16_384


def teach(adapter, seed, stream="default"):
    (prediction,) = adapter.predict(picture(seed), stream=stream)
    return adapter.feedback({prediction.id: "cat"}, stream=stream)


@only_redis
@pytest.mark.parametrize("labels_afterwards", [0, 1])
def test_a_stream_whose_parts_redis_has_lost_is_written_again(durable, backend, labels_afterwards):
    with durable() as first, backend.connect() as redis:
        teach(first, 1)
        wait_until(lambda: time.sleep(0.2) or not first.pool.count_unsaved())
        assert redis.delete(PARTS)
        if labels_afterwards:
            teach(first, 2)
            assert "row/0" in read_parts(backend)
    with durable() as second:
        assert second.feedback({}).labels == 1 + labels_afterwards


@only_redis
def test_an_evicting_redis_is_reported_and_an_idle_stream_is_put_back(durable, backend, caplog):
    with backend.connect() as redis:
        redis.config_set("maxmemory-policy", "allkeys-random")
        with durable() as adapter:
            teach(adapter, 1)
            redis.config_set("maxmemory", 1)
            wait_until(lambda: not redis.exists(PARTS))
            redis.config_set("maxmemory", 0)
            wait_until(lambda: "row/0" in read_parts(backend))
    assert "maxmemory-policy allkeys-random" in caplog.text


@only_redis
def test_a_stream_that_was_lost_while_out_of_memory_says_so(durable, backend):
    with durable() as first:
        teach(first, 1)
    with backend.connect() as redis:
        redis.delete(PARTS)
    with durable() as second:
        with pytest.raises(acclimate.StateError, match="lost the content"):
            teach(second, 2)
        second.forget()
        assert teach(second, 2).labels == 1


@only_redis
def test_a_stream_whose_summary_was_evicted_comes_back(durable, backend):
    with durable() as first:
        before = teach(first, 1)
    with backend.connect() as redis:
        redis.delete("acclimate:streams:")
    with durable(max_streams=1) as second:
        assert [second.describe()] == second.streams() == [before]


def test_streams_that_came_during_an_outage_keep_to_the_limit(durable, backend):
    with durable(max_streams=2) as adapter:
        teach(adapter, 1)
        with backend.broken():
            for name in "abc":
                with contextlib.suppress(acclimate.TooManyStreamsError):
                    adapter.predict(picture(), stream=name)
        wait_until(lambda: not (adapter.pool.health.is_failing or adapter.pool.count_unsaved()))
        assert adapter.pool.store.count() == len(adapter.streams()) == 2


@only_redis
def test_a_large_write_goes_in_pieces_and_leaves_none_behind(backend, monkeypatch):
    monkeypatch.setattr(redis_store, "_INLINE_BYTES", 100)
    monkeypatch.setattr(redis_store, "_PIECE_BYTES", 64)
    large, other = bytes(range(256)), bytes(range(200, 0, -1))
    with closing(open_store(backend.address)) as store, backend.connect() as redis:

        def write(parts, base):
            version = store.write(KEY, "a", Write(parts, "summary", base))
            return version, len(redis.keys("acclimate:piece:*"))

        assert write({"x": large, "y": large, "z": b"1"}, None) == (1, 8)
        assert write({"x": other, "y": b"2", "z": large}, 1) == (2, 8)
        assert store.read(KEY) == (2, {"x": other, "y": b"2", "z": large})
        assert write({"x": None}, 2) == (3, 4)
        assert {redis.ttl(piece) for piece in redis.keys("acclimate:piece:*")} == {-1}
        redis.delete(redis.keys("acclimate:piece:*")[0])
        with pytest.raises(OutOfStepError):
            write({"y": b"3"}, 3)
        assert write({"w": large}, None) == (4, 4)
        assert store.read(KEY)[1] == {"w": large}
        store.delete(KEY, "a")
        assert redis.keys("acclimate:piece:*") == []


def test_whichever_page_is_zeroed_the_others_streams_stay_and_all_can_be_deleted(tmp_path):
    sizes = {"head": 3000, "row/0": 6000, "row/1": 6000, "fit": 60_000}
    streams = {n: {part: n.encode() * size for part, size in sizes.items()} for n in "abcd"}
    with closing(open_store(str(sound := tmp_path / "sound"))) as store:
        for name, parts in streams.items():
            store.write(StreamKey("", name), "a", Write(parts, name))
    content, harmed = (sound / "streams.sqlite").read_bytes(), []
    for start in range(PAGE, len(content), PAGE):
        (folder := tmp_path / str(start)).mkdir()
        (folder / "streams.sqlite").write_bytes(
            content[:start] + bytes(PAGE) + content[start + PAGE :]
        )
        with closing(open_store(str(folder))) as store:
            assert sorted(store.list_names("")) == list(streams)
            harmed.append(sum(store.read(StreamKey("", n))[1] != streams[n] for n in streams))
            for name in streams:
                store.delete(StreamKey("", name), "a")
            store.write(KEY, "a", Write(streams["a"], "new"))
            assert (store.list_names(""), store.read(KEY)[1]) == (["default"], streams["a"])
        shutil.rmtree(folder)
    # Two streams can share a page. Only the one page that leads to all the rows harms them all.
    assert sorted(harmed)[-2] <= 2
    assert harmed.count(1) > len(harmed) / 3


@only_sqlite
def test_a_zeroed_page_costs_one_stream_which_says_so(durable, backend, caplog):
    with durable() as first:
        for name in ("before", "default", "after"):
            first.predict(pictures(*range(100 * len(name), 100 * len(name) + 150)), stream=name)
            teach(first, 1, name)
    path = Path(backend.address, "streams.sqlite")
    content = bytearray(path.read_bytes())
    start = content.index(read_parts(backend)["row/75"]) // PAGE * PAGE
    content[start : start + PAGE] = bytes(PAGE)
    path.write_bytes(content)
    with durable() as second:
        with pytest.raises(acclimate.StateError, match="Delete it"):
            second.feedback({"an id from before": "cat"})
        assert [teach(second, 2, name).labels for name in ("before", "after")] == [2, 2]
        second.forget()
        assert teach(second, 2).bank_size == 1
    (kept,) = Path(backend.address).glob("*.damaged")
    assert str(kept) in caplog.text


@pytest.mark.parametrize("byte", [b"\xff", b"?"])
def test_a_damaged_summary_is_made_anew(durable, backend, byte):
    with durable() as first:
        expected = [teach(first, 1, name) for name in ("default", "other")]
    with closing(open_store(backend.address)) as store:
        damaged = byte + store.summarise(KEY).encode()[1:]
    if "://" in backend.address:
        with backend.connect() as redis:
            redis.hset("acclimate:streams:", "default", damaged)
    else:
        with closing(sqlite3.connect(f"{backend.address}/streams.sqlite")) as database, database:
            query = "UPDATE streams SET summary = CAST(? AS TEXT) WHERE name = 'default'"
            database.execute(query, [damaged])
    with durable() as second:
        assert second.streams() == expected
    with closing(open_store(backend.address)) as store:
        assert store.summarise(KEY).startswith("{")


@pytest.fixture
def small_disk(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    mount = ["sh", "-c", 'mount -t tmpfs -o size=24m tmpfs "$0"', folder]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield folder
    subprocess.run(["umount", folder], check=True)


def fill(disk):
    with contextlib.suppress(OSError), (disk / "filler").open("ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))


def test_on_a_full_disk_the_server_starts_names_the_cause_and_can_delete(tiny_flags, small_disk):
    def label(stream):
        (answer,) = server.post(f"/predict?stream={stream}", files=files(1)).json()["predictions"]
        labels = [{"id": answer["id"], "label": "cat"}]
        return server.post(f"/feedback?stream={stream}", json={"labels": labels})

    with serving(*tiny_flags, "--state", small_disk) as server:
        assert label("kept").is_success
    with closing(open_store(str(small_disk))) as store:
        rows = {f"row/{row}": bytes(9000) for row in range(600)}
        store.write(
            StreamKey("", "large"), "a", Write(rows, store.summarise(StreamKey("", "kept")))
        )
    fill(small_disk)
    with serving(*tiny_flags, "--state", small_disk) as server:
        fill(small_disk)
        assert server.get("/streams/kept").json()["labels"] == 1
        refusal = label("kept")
        assert (refusal.status_code, "is full" in refusal.text) == (503, True)
        assert server.delete("/streams/large").status_code == 204
        assert shutil.disk_usage(small_disk).free > 4 << 20
        wait_until(lambda: label("kept").is_success)


def test_a_store_that_cannot_even_be_created_is_waited_for(tiny, small_disk):
    fill(small_disk)
    adapter = acclimate.Adapter(**tiny, precision="fp32")
    with keep_streams(adapter, str(small_disk / "state")) as pool:
        assert "is full" in pool.describe_store()
        with pytest.raises(acclimate.StateError, match="is full"):
            teach(adapter, 1)
        (small_disk / "filler").unlink()
        wait_until(lambda: not (pool.health.is_failing or pool.count_unsaved()))
        info = teach(adapter, 2)
    assert (info.bank_size, info.labels, info.shadow) == (2, 1, False)


def test_memory_stays_bounded_while_the_store_fails_and_no_label_is_lost(durable, backend):
    names = [f"old {number}" for number in range(12)]
    with durable(stream_memory=1) as adapter:
        for name in names:
            teach(adapter, 0, name)
        batch = adapter.manager.encode(pictures(*range(1, 150)), exact=True)
        with backend.broken():
            for name in [*names, *map(str, range(12))]:
                adapter.manager.answer(StreamKey("", name), batch, top_k=1, explain=False)
                assert adapter.pool.bytes_held <= 2**20
        wait_until(lambda: not (adapter.pool.health.is_failing or adapter.pool.unreleased))
        wait_until(lambda: not adapter.pool.count_unsaved())
        assert {adapter.feedback({}, stream=name).labels for name in names} == {1}


@pytest.mark.parametrize(("labelled_too", "left"), [(False, ["labelled", "set"]), (True, [])])
def test_unused_streams_expire_but_labels_only_when_asked(durable, labelled_too, left):
    def list_names(adapter):
        return [each.name for each in adapter.streams()]

    with durable() as first:
        teach(first, 1, "labelled")
        first.configure("set", shadow=True)
        first.predict(picture(), stream="unused")
    with durable({"expire_days": 1e-5, "expire_labelled": labelled_too}) as second:
        second.predict(picture(), stream="in use")
        wait_until(lambda: list_names(second) == ["in use", *left])
        # Longer than a stream may go unused.
        time.sleep(1.2)
        assert list_names(second) == ["in use", *left]


def test_past_the_stores_size_only_new_streams_are_refused(durable):
    with durable() as first:
        teach(first, 1)
    with durable({"max_store_mb": 1}) as second:
        second.pool.store.write(StreamKey("x", "y"), "a", Write({"z": bytes(2**21)}, "{}"))
        wait_until(lambda: second.pool.stored_bytes > 2**21 and second.pool.stored_count == 2)
        with pytest.raises(acclimate.TooManyStreamsError, match="max_store_mb"):
            second.predict(picture(), stream="new")
        assert teach(second, 2).labels == 2
