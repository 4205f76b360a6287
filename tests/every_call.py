"""Every call of the library on one device, where any tensor left on the CPU would raise."""

import pytest

from acclimate import Adapter, options
from acclimate.streams import factory
from acclimate.streams.journal import Journal
from acclimate.types import StreamKey
from tests.helpers import encoded, picture, with_crops


def check_against_the_cpu(model, generic, device):
    here = list(_play(model, generic, "cpu"))
    assert list(_play(model, generic, device)) == pytest.approx(here, abs=0.02)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(factory, "_MOST_ROWS_ON_THE_HOST", 0)
        assert list(_play(model, generic, device)) == pytest.approx(here, abs=0.02)


def _play(model, generic, device):
    settings = {"precision": "fp32", "bank_capacity": 256, "thumbnails": True}
    adapter = Adapter(model, generic=generic, device=device, **settings)
    adapter.manager.encoder.crops_on_device = True
    for method in options.METHODS:
        adapter.configure(method, method=method)
        for seed in range(6):
            batch = with_crops(
                encoded(64, seed, classes=3, device=adapter.manager.factory.bank_device)
            )
            if seed > 2:
                batch = batch.select(sorted(range(64), key=lambda at: at % 3))
            answers = adapter.manager.answer(
                StreamKey("", method), batch, top_k=3, explain=True
            ).predictions
            yield sum(each.confidence for each in answers) / len(answers)
            adapter.feedback({answers[0].id: 0}, stream=method)
        adapter.feedback(
            dict.fromkeys(adapter.suggest(3, stream=method, purpose="audit"), "unknown"),
            stream=method,
        )
        known = {"classes": [0, 2], "priors": {"0": 0.4}, "costs": {"2": 2}}
        adapter.configure(copy := f"{method} copy", copy_of=method, frozen=True, **known)
        outcome = adapter.manager.answer(StreamKey("", copy), batch, top_k=1, explain=True)
        yield sum(each.confidence for each in outcome.predictions) / len(batch)
        yield _look_around(adapter, method)
    images = [picture(seed, (700, 90) if seed == 3 else (96, 64)) for seed in range(10)]
    for learner in options.LEARNERS:
        adapter.configure(learner, learner=learner, step_images=4, guard=False)
        adapter.predict(images[:6], stream=learner)
        adapter.configure(learner, guard=True)
        yield adapter.predict(images[6:], stream=learner)[0].source.confidence
        yield _look_around(adapter, learner)


def _look_around(adapter, name):
    assert adapter.suggest(stream=name)
    assert adapter.manager.map(StreamKey("", name))
    with adapter.manager.pool.use(StreamKey("", name)) as stream:
        parts = Journal(stream).collect(bulk=True, final=True)
        restored = adapter.manager.factory.restore(name, parts, {}).stream
    return restored.describe().signals.drift.distance
