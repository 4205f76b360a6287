"""Batching and failure, with the model thread held still so that the order is certain."""

import asyncio
import contextlib
import threading

import pytest
from torch import nn

import acclimate
from acclimate_service.errors import InferenceError, OverloadedError
from acclimate_service.pipeline import Pipeline
from tests.helpers import picture

BLACK = picture().point(lambda _: 0)


class Fragile(nn.Module):
    """Fails on a black image, and on all images once `broken` is set."""

    broken = False

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(3, 2)

    def forward(self, images):
        if Fragile.broken or (images.amax((1, 2, 3)) < -1.5).any():
            raise RuntimeError("device lost")
        return self.head(images.mean((2, 3)))


@pytest.fixture
def pipeline(tiny):
    built = Pipeline(lambda: acclimate.Adapter(Fragile(), generic=tiny["generic"]), max_queue=4)
    with contextlib.closing(built):
        yield built


def send_together(pipeline, requests):
    """Each request is a stream's name and its images."""

    async def send():
        gate = threading.Event()
        holding = asyncio.create_task(pipeline.call(lambda: gate.wait(60)))
        tasks = [
            asyncio.create_task(pipeline.predict(images, stream=stream, top_k=1))
            for stream, images in requests
        ]
        decoded = ("acclimate_stage_seconds_count", {"stage": "decode"})
        sample = pipeline.metrics.registry.get_sample_value
        while (sample(*decoded) or 0) + sum(task.done() for task in tasks) < len(tasks):
            await asyncio.sleep(0.005)
        gate.set()
        await holding
        return await asyncio.gather(*tasks, return_exceptions=True)

    return asyncio.run(send())


def test_waiting_requests_share_a_pass_and_keep_their_own_answers(pipeline):
    requests = [("a", [picture(1), picture(2)]), ("b", [picture(3)]), ("a", [picture(4)])]
    results = send_together(pipeline, requests)
    assert pipeline.metrics.registry.get_sample_value("acclimate_batch_size_count") == 1
    for (_, images), result in zip(requests, results, strict=True):
        ids = [pipeline.adapter.encoder.prepare(image).id for image in images]
        assert [prediction.id for prediction in result] == ids
    assert {s.name: s.bank_size for s in pipeline.adapter.streams()} == {"a": 3, "b": 1}


def test_one_failing_request_spares_the_others(pipeline):
    good, bad = send_together(pipeline, [("a", [picture()]), ("b", [BLACK])])
    assert len(good) == 1
    assert isinstance(bad, InferenceError)
    assert pipeline.healthy


def test_a_full_queue_refuses_and_recovers(pipeline):
    results = send_together(pipeline, [("a", [picture(seed)]) for seed in range(6)])
    assert [type(result) for result in results] == [list] * 4 + [OverloadedError] * 2
    assert len(asyncio.run(pipeline.predict([picture()], stream="a", top_k=1))) == 1


def test_a_lost_device_turns_unhealthy(pipeline, monkeypatch):
    monkeypatch.setattr(Fragile, "broken", True)
    with pytest.raises(InferenceError, match="device lost"):
        asyncio.run(pipeline.predict([picture()], stream="a", top_k=1))
    assert not pipeline.healthy
