"""Batching, order and failure, with the models held still so that the order is certain."""

import asyncio
import contextlib
import io
import threading

import httpx
import pytest
import torch
from torch import nn

import acclimate
from acclimate import ModelError
from acclimate.learners.bn import Bn
from acclimate.types import StreamKey
from acclimate_service.app import create_app
from acclimate_service.errors import OverloadedError
from acclimate_service.http import paths
from acclimate_service.http.access import Access
from acclimate_service.serving.pipeline import Pipeline
from acclimate_service.settings import Settings
from tests.helpers import picture, pictures, saved

BLACK = picture().point(lambda _: 0)


class Gate:
    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def pass_through(self):
        self.reached.set()
        assert self.opened.wait(60)


class Fragile(nn.Module):
    """Fails on a black image, and on all images once `broken` is set."""

    broken, gate, seen = False, None, 0

    def __init__(self):
        super().__init__()
        self.norm, self.head = nn.BatchNorm1d(3), nn.Linear(3, 2)

    def forward(self, images):
        Fragile.seen += len(images)
        if Fragile.gate:
            Fragile.gate.pass_through()
        if Fragile.broken or (images.amax((1, 2, 3)) < -1.5).any():
            raise RuntimeError("device lost")
        return self.head(self.norm(images.mean((2, 3))))


@pytest.fixture
def pipeline(tiny):
    adapter = acclimate.Adapter(
        Fragile(),
        preprocessing="imagenet",
        generic=tiny["generic"],
        precision="fp32",
        renormalise=False,
    )
    with contextlib.closing(Pipeline(adapter.manager, Settings(max_queue=8))) as built:
        built.adapter = adapter
        yield built
    Fragile.gate = None


def post(pipeline, stream, images):
    return asyncio.create_task(pipeline.predict(images, StreamKey("", stream), top_k=1))


def count(pipeline, name, **labels):
    return pipeline.metrics.registry.get_sample_value(f"acclimate_{name}", labels) or 0


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


def send_together(pipeline, requests, cancel=()):
    """Each request is a stream's name and its images. One more image goes first, and is held."""

    async def send():
        Fragile.gate, Fragile.seen = Gate(), -1
        holding = post(pipeline, "holding", [picture(99)])
        await until(Fragile.gate.reached.is_set)
        tasks = [post(pipeline, *request) for request in requests]
        await until(
            lambda: (
                count(pipeline, "stage_seconds_count", stage="decode")
                > sum(not t.done() for t in tasks)
            )
        )
        for at in cancel:
            tasks[at].cancel()
            await asyncio.wait([tasks[at]])
        Fragile.gate.opened.set()
        await holding
        pipeline.adapter.forget("holding")
        return await asyncio.gather(*tasks, return_exceptions=True)

    return asyncio.run(send())


def test_waiting_requests_share_a_pass_and_keep_their_own_answers(pipeline):
    requests = [("a", pictures(1, 2)), ("b", pictures(3)), ("a", pictures(4))]
    results = send_together(pipeline, requests)
    assert count(pipeline, "batch_size_count") == 2
    for (_, images), result in zip(requests, results, strict=True):
        ids = [pipeline.adapter.manager.encoder.prepare(image).id for image in images]
        assert [prediction.id for prediction in result] == ids
    assert {s.name: s.bank_size for s in pipeline.adapter.streams()} == {"a": 3, "b": 1}


def test_one_image_does_not_wait_for_another_streams_bulk(pipeline):
    pipeline.admission.waiting.limit = 100
    encoder, batches = pipeline.manager.encoder, []
    encode = encoder.encode
    encoder.encode = lambda images, lazy: batches.append([i.id for i in images]) or encode(images)
    bulk, (single,) = send_together(pipeline, [("a", pictures(*range(40))), ("b", pictures(50))])
    assert [single.id in ids for ids in batches].index(True) <= 2 < len(batches) - 5
    assert [each.id for each in bulk] == [encoder.prepare(p).id for p in pictures(*range(40))]


def test_one_image_does_not_wait_for_another_streams_decoding(pipeline):
    gate = Gate()

    class Slow(io.BytesIO):
        def read(self, *size):
            gate.pass_through()
            return super().read(*size)

    async def send():
        bulk = post(pipeline, "a", [Slow(saved(each)) for each in pictures(*range(7))])
        await until(gate.reached.is_set)
        try:
            async with asyncio.timeout(30):
                return await post(pipeline, "b", pictures(50))
        finally:
            gate.opened.set()
            await bulk

    assert len(asyncio.run(send())) == 1


def test_a_deletion_does_not_overtake_a_batch_that_is_still_being_encoded(pipeline):
    async def send():
        Fragile.gate = Gate()
        earlier = post(pipeline, "a", pictures(1, 2, 3))
        await until(Fragile.gate.reached.is_set)
        deletion = asyncio.create_task(pipeline.change(pipeline.manager.forget, StreamKey("", "a")))
        refused, later = post(pipeline, "a", [b""]), post(pipeline, "a", pictures(4))
        await asyncio.wait([refused])
        assert isinstance(refused.exception(), acclimate.BadImagesError)
        await pipeline.change(lambda key: None, StreamKey("", "b"))
        Fragile.gate.opened.set()
        await asyncio.gather(earlier, deletion, later)

    pipeline.adapter.predict(picture(), stream="a")
    asyncio.run(send())
    assert pipeline.adapter.describe("a").bank_size == 1


def test_one_failing_request_spares_the_others(pipeline):
    good, bad = send_together(pipeline, [("a", [picture()]), ("b", [BLACK])])
    assert len(good) == 1
    assert isinstance(bad, ModelError)
    assert pipeline.health.is_healthy


def test_a_full_queue_refuses_and_recovers(pipeline):
    results = send_together(pipeline, [("a", [picture(seed)]) for seed in range(9)])
    assert [type(result) for result in results] == [list] * 7 + [OverloadedError] * 2
    assert len(asyncio.run(pipeline.predict([picture()], StreamKey("", "a"), top_k=1))) == 1


def test_abandoned_work_never_reaches_the_model(pipeline):
    send_together(pipeline, [("a", pictures(1, 2)), ("b", pictures(3))], cancel=[0])
    assert (Fragile.seen, [stream.name for stream in pipeline.adapter.streams()]) == (1, ["b"])


def test_a_lost_device_turns_unhealthy(pipeline, monkeypatch):
    monkeypatch.setattr(Fragile, "broken", True)
    with pytest.raises(ModelError, match="device lost"):
        asyncio.run(pipeline.predict([picture()], StreamKey("", "a"), top_k=1))
    assert not pipeline.health.is_healthy


class Overflowing(nn.Module):
    """NaN for a black image. Once `broken` is set, for all but a blank one."""

    broken = False

    def forward(self, images):
        is_bad = images.amax((1, 2, 3)) < -1.5
        is_bad |= Overflowing.broken & (images.std((2, 3)).amax(1) > 0.01)
        return images.mean((2, 3)).where(~is_bad[:, None], torch.nan)


def test_the_probes_fail_once_the_model_gives_only_nan(tiny, monkeypatch):
    options = {"preprocessing": "imagenet", "generic": tiny["generic"], "precision": "fp32"}

    async def try_image(image):
        reply = await client.post("/predict", content=saved(image))
        probes = [await client.get(path) for path in paths.PROBES]
        return reply.status_code, {each.status_code for each in probes}

    with contextlib.closing(
        Pipeline(acclimate.Adapter(Overflowing(), **options).manager, Settings())
    ) as pipeline:
        app = create_app(pipeline, Access({}, loopback_only=True), Settings())
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")
        assert asyncio.run(try_image(BLACK)) == (500, {200})
        monkeypatch.setattr(Overflowing, "broken", True)
        assert asyncio.run(try_image(picture())) == (500, {503})
        monkeypatch.setattr(Overflowing, "broken", False)
        assert asyncio.run(try_image(picture())) == (200, {200})


def test_a_stream_in_shadow_mode_shares_no_batch_with_a_live_one(pipeline):
    pipeline.adapter.configure("shadow", shadow=True)
    send_together(pipeline, [(name, [picture()]) for name in ("live", "shadow", "shadow")])
    assert (count(pipeline, "batch_size_count"), Fragile.seen) == (3, 3)


def test_a_stuck_step_holds_up_its_own_stream_alone(pipeline, monkeypatch, caplog):
    gate = Gate()

    def step(learner, batch):
        gate.pass_through()
        raise RuntimeError("late fault")

    monkeypatch.setattr(Bn, "step", step)
    for name in ("pupil", "classmate"):
        pipeline.adapter.configure(name, learner="bn", step_images=3)

    async def send():
        timed_out = post(pipeline, "pupil", pictures(1, 2, 3))
        await until(gate.reached.is_set)
        timed_out.cancel()
        await asyncio.wait([timed_out])
        assert len(await post(pipeline, "classmate", pictures(1))) == 1
        again = post(pipeline, "pupil", pictures(1, 2, 3, 4))
        assert len(await post(pipeline, "other", pictures(5, 6, 7))) == 3
        with pytest.raises(OverloadedError, match="learners"):
            await post(pipeline, "pupil", pictures(8))
        assert (again.done(), pipeline.adapter.describe("pupil").bank_size) == (False, 3)
        gate.opened.set()
        assert len(await again) == 4

    asyncio.run(send())
    assert "late fault" in caplog.text
