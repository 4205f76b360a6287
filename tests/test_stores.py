"""The contract that every store keeps."""

from contextlib import closing

import pytest

from acclimate import SettingError, StateError
from acclimate.types import StreamKey
from acclimate_service.storage import LeaseHeldError, LeaseLostError, OutOfStepError, Write
from acclimate_service.storage.opening import open_store
from benchmarks.harness import wait_until

KEY = StreamKey("", "site 1/tür'); DROP *")


@pytest.fixture
def store(backend):
    with closing(open_store(backend.address)) as opened:
        opened.acquire(KEY, "a")
        yield opened


def test_parts_are_added_changed_removed_and_replaced(store):
    assert (store.read(KEY), store.summarise(KEY), store.count()) == ((0, {}), None, 0)
    first = store.write(KEY, "a", Write({"x": b"\0\xff", "y": b"2", "z": b"3"}, "one"))
    second = store.write(KEY, "a", Write({"y": b"4", "z": None}, "two", first))
    assert store.read(KEY) == (second, {"x": b"\0\xff", "y": b"4"})
    assert (store.list_names(""), store.count()) == ([KEY.name], 1)
    assert store.read_summaries("", ["other", KEY.name]) == {KEY.name: "two"}
    store.write(KEY, "a", Write({"w": b"5"}, "three"))
    assert store.read(KEY)[1] == {"w": b"5"}
    store.write(KEY, "a", Write({}, None))
    assert (store.read(KEY)[1], store.list_names(""), store.count()) == ({}, [], 0)


def test_owners_share_no_stream(store):
    theirs = KEY._replace(owner="bob")
    store.write(KEY, "a", Write({"x": b"1"}, "mine"))
    assert (store.read(theirs)[1], store.summarise(theirs)) == ({}, None)
    assert store.list_names("bob") == []


def test_a_write_on_another_version_changes_nothing(store):
    version = store.write(KEY, "a", Write({"x": b"1"}, "one"))
    with pytest.raises(OutOfStepError):
        store.write(KEY, "a", Write({"x": b"2"}, "two", version + 1))
    assert store.read(KEY) == (version, {"x": b"1"})


def test_a_lease_excludes_others_until_it_is_released(store):
    with pytest.raises(LeaseHeldError):
        store.acquire(KEY, "b")
    store.release(KEY, "b")
    with pytest.raises(LeaseLostError):
        store.write(KEY, "b", Write({"x": b"1"}, "one"))
    store.release(KEY, "a")
    store.acquire(KEY, "b")
    assert store.write(KEY, "b", Write({"x": b"1"}, "one"))


@pytest.mark.parametrize("successors_write", [Write({"x": b"2"}, "two"), Write({}, None)])
def test_a_holder_that_wakes_up_late_is_fenced_out(store, successors_write):
    store.write(KEY, "a", Write({"x": b"1"}, "one"))
    store.renew("a", 0.05)

    def take_over():
        try:
            return store.acquire(KEY, "b") is None
        except LeaseHeldError:
            return False

    wait_until(take_over)
    store.write(KEY, "b", successors_write)
    store.release(KEY, "b")
    store.renew("a")
    with pytest.raises(LeaseLostError):
        store.write(KEY, "a", Write({"x": b"3"}, "late"))
    assert store.read(KEY)[1] == successors_write.parts


def test_each_owners_shadow_mode_is_set_and_removed(store):
    for owner, shadow in (("", False), ("bob", True), ("eve", True), ("", True), ("eve", None)):
        store.write_shadow(owner, shadow)
    store.write_shadow("bob", False)
    assert store.read_shadows() == {"": True, "bob": False}


def test_the_first_identity_stays(store):
    assert (store.claim("first"), store.claim("second")) == ("first", "first")


def test_a_failed_write_is_a_state_error_and_the_store_recovers(store, backend):
    version = store.write(KEY, "a", Write({"x": b"1"}, "one"))
    with backend.broken(), pytest.raises(StateError) as raised:
        store.write(KEY, "a", Write({"y": b"2"}, "two"))
    assert "hunter2" not in f"{raised.value} {store}"
    assert store.read(KEY) == (version, {"x": b"1"})


def test_a_wrong_address_is_explained(tmp_path):
    with pytest.raises(SettingError, match="redis://"):
        open_store("postgres://host/db")
    (tmp_path / "streams.sqlite").write_text("not a database, and not to be overwritten")
    with pytest.raises(StateError, match="not a database"):
        open_store(str(tmp_path))
    assert (tmp_path / "streams.sqlite").read_text().endswith("overwritten")
