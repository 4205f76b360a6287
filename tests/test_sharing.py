"""What keys, images and learners must share: the queue, the streams, and memory."""

import asyncio
import base64
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import acclimate
from acclimate.engines import runner
from acclimate.learners.bn import Bn
from acclimate.options import Quota
from acclimate.streams import StreamPool
from acclimate.types import StreamKey
from acclimate_service.app import create_app
from acclimate_service.errors import OverloadedError
from acclimate_service.http.access import Access
from acclimate_service.serving.admission import Admission
from acclimate_service.serving.pipeline import Pipeline
from acclimate_service.settings import Settings
from acclimate_service.storage.opening import open_pool
from tests.helpers import picture, pictures, saved

OWNERS = ("alice", "bob")


class Overlap:
    """Wraps a function, and notes how many calls of it ran at once."""

    def __init__(self, function):
        self.running, self.most = [], 0

        def wrapped(*arguments, **keywords):
            self.running.append(None)
            time.sleep(0.03)
            self.most = max(self.most, len(self.running))
            self.running.pop()
            return function(*arguments, **keywords)

        self.wrapped = wrapped


@given(st.integers(1, 60), st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 30))))
def test_a_quota_is_never_passed_and_keeps_each_owners_share(limit, requests):
    quota = Quota(limit, "abc")
    for owner, amount in requests:
        quota.used[owner] += amount * quota.allows(owner, amount)
    assert quota.used.total() <= limit
    for owner in "abc":
        if (rest := limit // 6 - quota.used[owner]) > 0:
            assert quota.allows(owner, rest)
    assert Quota(limit).allows("", limit)


def test_a_key_that_floods_the_queue_leaves_room_for_another(adapter):
    admission = Admission(StreamPool(adapter.manager.factory, OWNERS), 64)
    with contextlib.ExitStack() as waiting:
        for owner in OWNERS:
            with pytest.raises(OverloadedError, match="share of the limit of 64"):  # noqa: PT012
                while True:
                    waiting.enter_context(admission.admit(StreamKey(owner, "a"), 4))
        assert admission.waiting.used == {"alice": 48, "bob": 16}


@pytest.mark.parametrize(
    ("limit", "is_stored"),
    [({"max_streams": 8}, False), ({"max_streams": 8}, True), ({"stream_memory": 1}, False)],
)
def test_a_key_cannot_take_every_stream(tiny, backend, limit, is_stored):
    def count_allowed(owner):
        with contextlib.suppress(acclimate.TooManyStreamsError):
            for count in range(100):
                with pool.change(StreamKey(owner, str(count)), create=True):
                    pass
        return count

    factory = acclimate.Adapter(**tiny, **limit, precision="fp32").manager.factory
    with contextlib.ExitStack() as stack:
        pool = StreamPool(factory, OWNERS)
        if is_stored:
            pool = stack.enter_context(open_pool(factory, Settings(state=backend.address), OWNERS))
        hers, his = map(count_allowed, OWNERS)
    assert hers == 3 * his > 0


def test_over_the_limit_on_memory_a_stream_can_still_be_made_smaller(tiny):
    adapter = acclimate.Adapter(**tiny, precision="fp32", stream_memory=1)
    with pytest.raises(acclimate.TooManyStreamsError):  # noqa: PT012
        for start in range(0, 4000, 200):
            adapter.predict(pictures(*range(start, start + 200)))
    assert adapter.configure(method="source", shadow=True).shadow


def test_a_deletion_does_not_overtake_json_that_waits_to_be_parsed(adapter):
    body = {"images": [base64.b64encode(saved(picture()) + bytes(4 << 20)).decode()]}

    async def send():
        with adapter.manager.encoder.decode_budget.reserve(2**40):
            posting = asyncio.create_task(client.post("/predict", json=body))
            await asyncio.sleep(0.3)
            deletion = asyncio.create_task(client.delete("/streams/default"))
            await asyncio.sleep(0.3)
        return [reply.status_code for reply in await asyncio.gather(posting, deletion)]

    with contextlib.closing(Pipeline(adapter.manager, Settings())) as pipeline:
        app = create_app(pipeline, Access({}, loopback_only=True), Settings())
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")
        assert (asyncio.run(send()), adapter.streams()) == ([200, 204], [])


@pytest.mark.parametrize(("side", "most"), [(64, 4), (140, 2), (400, 1)])
def test_as_many_images_are_decoded_at_once_as_fit_the_bound(tiny, monkeypatch, side, most):
    encoder = acclimate.Adapter(**tiny, precision="fp32", decode_memory=1).manager.encoder
    monkeypatch.setattr(runner, "decode_image", (overlap := Overlap(runner.decode_image)).wrapped)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(encoder.prepare, [saved(picture(size=(side, side)))] * 16))
    assert overlap.most == most


@pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
def test_learners_that_come_back_from_the_store_step_one_at_a_time(durable, monkeypatch):
    async def post_to_all(pipeline):
        keys = [StreamKey("", name) for name in "abcd"]
        await asyncio.gather(*(pipeline.predict(pictures(*range(9)), k, top_k=1) for k in keys))

    with durable() as first:
        for name in "abcd":
            first.configure(name, learner="bn", step_images=4)
    monkeypatch.setattr(Bn, "step", (overlap := Overlap(Bn.step)).wrapped)
    with durable() as second, contextlib.closing(Pipeline(second.manager, Settings())) as pipeline:
        asyncio.run(post_to_all(pipeline))
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda n: second.predict(pictures(*range(9, 18)), stream=n), "abcd"))
        assert min(each.steps for each in second.streams()) > 1
    assert overlap.most == 1
