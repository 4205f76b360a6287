"""Shadow mode, and thumbnails: what the server does only when it is told to."""

import io
from contextlib import contextmanager

import pytest
import timm
import torch
from PIL import Image

import acclimate
from acclimate.types import StreamKey
from acclimate_service.storage import writer
from benchmarks.harness import keep_streams, serving, wait_until
from tests.helpers import files, picture, pictures, saved


def contradict(adapter, stream="default"):
    """Labels an image against the source, so that the two answers differ."""
    (first,) = adapter.predict(picture(), stream=stream)
    adapter.feedback({first.id: (first.source.class_index + 1) % 3}, stream=stream)


def test_it_returns_the_sources_answer_and_adapts_just_as_when_live(tiny, adapter):
    shadow = acclimate.Adapter(**tiny, precision="fp32", shadow=True)
    alone = acclimate.Adapter(**tiny, precision="fp32", method="source")
    for each in (shadow, adapter, alone):
        contradict(each)
    hidden, live, own = (each.predict(pictures(*range(70))) for each in (shadow, adapter, alone))
    assert hidden[0].changed
    assert [each.adapted for each in hidden] == [each.top[0] for each in live]
    assert [each.label for each in hidden] == [each.label for each in own]
    assert [each.top[0] for each in hidden] == [each.source for each in live]
    assert shadow.describe().signals == adapter.describe().signals
    shadow.set_shadow(False)
    assert shadow.predict(pictures(0, 80)) == adapter.predict(pictures(0, 80))


@pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
@torch.no_grad()
def test_it_is_exact_on_default_options_however_a_stream_comes_to_it(assets, tiny, backend):
    def is_exact(stream):
        answers = adapter.predict(images, stream=stream)
        ids.add(tuple(each.id for each in answers))
        found = torch.tensor([[score.confidence for score in each.top] for each in answers])
        same_classes = [each.class_index for each in answers] == own.indices[:, 0].tolist()
        return same_classes and torch.allclose(found, own.values, atol=1e-5)

    folder, ids = assets / "models/pacs_photo", set()
    images = [path.read_bytes() for path in sorted(assets.glob("data/pacs/cartoon/*/*"))[::100]]
    # Large enough to be decoded at a reduced scale.
    images.append(saved(Image.open(io.BytesIO(images[0])).resize((2000, 2000)), "JPEG"))
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    pixels = torch.stack([transform(Image.open(io.BytesIO(each))) for each in images])
    own = model(pixels).softmax(1).topk(5)

    adapter = acclimate.Adapter(folder, generic=tiny["generic"])
    with keep_streams(adapter, backend.address) as running:
        assert not is_exact("live")
        adapter.configure("own", shadow=True)
        assert is_exact("own")
        running.hand_over(StreamKey("", "own"))
        assert not adapter.manager.is_shadow(StreamKey("", "own"))
        assert is_exact("own")
        adapter.set_shadow(True)
        assert is_exact("live")
    assert len(ids) == 1


def test_one_call_switches_a_stream_or_the_server_and_keeps_the_bank(tiny_flags):
    def returns_source(stream):
        (prediction,) = client.predict(picture(), stream=stream)
        assert prediction.changed
        assert prediction.shadow == client.describe(stream).shadow
        return prediction.label == prediction.source.label

    with (
        serving(*tiny_flags, "--shadow") as server,
        acclimate.Client(str(server.base_url)) as client,
    ):
        assert "shadow mode" in server.banner
        contradict(client, "a")
        contradict(client, "b")
        client.configure("a", shadow=False)
        assert (returns_source("a"), returns_source("b")) == (False, True)
        client.configure("a", shadow=True)
        client.set_shadow(False)
        assert (returns_source("a"), returns_source("b")) == (True, False)
        assert not client.configure("a", shadow="default").shadow
        assert server.put("/settings", json={"shadow": "no"}).status_code == 422


def test_switches_are_stored_reach_other_servers_and_yield_to_a_new_option(
    tiny, backend, monkeypatch
):
    monkeypatch.setattr(writer, "_TICK_SECONDS", 0.05)

    @contextmanager
    def start(shadow):
        adapter = acclimate.Adapter(**tiny, precision="fp32", shadow=shadow)
        with keep_streams(adapter, backend.address):
            yield adapter

    def list_modes(adapter):
        return {each.name: each.shadow for each in adapter.streams()}

    with start(shadow=True) as first, start(shadow=True) as second:
        first.configure("own", shadow=True)
        first.configure("plain")
        first.set_shadow(False)
        wait_until(lambda: not second.manager.read_shadow(""))
        assert second.manager.read_shadow("bob")
        with backend.broken(), pytest.raises(acclimate.StateError):
            first.manager.set_shadow("bob", False)
        assert first.manager.read_shadow("bob")
    for option, expected in ((True, False), (False, False), (True, True)):
        with start(shadow=option) as later:
            assert list_modes(later) == {"own": True, "plain": expected}
            assert later.predict(picture(), stream="own")[0].shadow
    with start(shadow=False) as live:
        live.set_shadow(True)
        with start(shadow=True), start(shadow=False) as third:
            assert third.manager.read_shadow("")


@pytest.mark.parametrize("backend", ["redis"], indirect=True)
def test_a_stream_that_cannot_be_loaded_does_not_go_live(adapter, backend):
    with keep_streams(adapter, backend.address) as running:
        adapter.configure(shadow=True)
        running.hand_over(StreamKey("", "default"))
        with backend.broken():
            assert adapter.predict(picture())[0].shadow
            adapter.predict(picture(), stream="new")
        wait_until(lambda: not running.count_unsaved())
        assert (adapter.describe().shadow, adapter.describe("new").shadow) == (True, False)


def test_no_thumbnail_is_kept_unless_asked_for(server):
    (prediction,) = server.post("/predict", files=files(1)).json()["predictions"]
    assert server.get(f"/thumbnails/{prediction['id']}").status_code == 404


def test_a_thumbnail_lasts_as_long_as_its_row(tiny):
    adapter = acclimate.Adapter(**tiny, precision="fp32", thumbnails=True, bank_capacity=8)
    ids = [each.id for each in adapter.predict(pictures(*range(30)))]
    kept = {
        id_: jpeg
        for id_ in ids
        if (jpeg := adapter.manager.find_thumbnail(StreamKey("", "default"), id_))
    }
    assert (len(kept), Image.open(io.BytesIO(kept[ids[-1]])).size) == (8, (160, 160))
    assert not adapter.manager.find_thumbnail(StreamKey("bob", "default"), ids[-1])
    adapter.forget()
    assert not adapter.manager.find_thumbnail(StreamKey("", "default"), ids[-1])
