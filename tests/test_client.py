"""The Python client and `acclimate predict`, against a real server."""

import asyncio
import io
import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

import acclimate
from acclimate import AsyncClient, BadImagesError, Client, RequestError
from acclimate.client.calls import Calls
from acclimate.client.exchange import exchange
from benchmarks.harness import find_free_port, serving
from tests.helpers import picture, pictures, run, saved


@pytest.fixture
def client(server):
    with Client(str(server.base_url)) as opened:
        yield opened


def count_posts(server):
    return server.read_metrics().get(("acclimate_requests_total", "POST", "/predict", "200"), 0)


def test_it_loads_no_torch(server):
    program = (
        "import sys, acclimate, PIL.Image\n"
        f"acclimate.Client('{server.base_url}').predict(PIL.Image.new('RGB', (9, 9)))\n"
        "print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "httpx" in loaded
    assert not {"torch", "fastapi"} & set(loaded)


def test_every_kind_of_input_gets_the_librarys_answer(client, adapter, tmp_path):
    picture(0).save(path := tmp_path / "a.png")

    def inputs():
        translucent = picture(4).convert("RGBA")
        translucent.putalpha(100)
        opened = io.BytesIO(saved(picture(2)))
        return [path, str(path), saved(picture(1)), opened, np.asarray(picture(3)), translucent]

    options = {"stream": "kinds", "top_k": 2, "explain": True}
    assert client.predict(inputs(), **options) == adapter.predict(inputs(), **options)
    assert [len(client.predict(each)) for each in inputs()] == [1] * 6
    assert client.predict([]) == []


def test_a_large_input_is_split_and_keeps_its_order(server, client, adapter):
    before, images = count_posts(server), (picture(seed, (20, 20)) for seed in range(600))
    ids = [each.id for each in client.predict(images, stream="many")]
    assert count_posts(server) - before == 10
    assert ids[590:] == [
        each.id for each in adapter.predict(picture(s, (20, 20)) for s in range(590, 600))
    ]
    client.predict(np.zeros((3, 3000, 2000, 3), np.uint8), stream="many")
    assert count_posts(server) - before == 12


@pytest.mark.parametrize("bad", [b"<html>", "no-such-file.jpg", np.zeros((4, 4, 3))])
def test_a_bad_image_is_named_by_its_place_and_earlier_answers_are_kept(server, bad):
    with (
        Client(str(server.base_url), batch_size=2) as client,
        pytest.raises(BadImagesError) as raised,
    ):
        client.predict([*pictures(1, 2, 3), bad])
    # As a process pool would pass it on.
    error = pickle.loads(pickle.dumps(raised.value))
    assert (list(error.reasons), len(error.answered), str(error)) == ([3], 2, str(raised.value))


@pytest.mark.parametrize("name", ["..", "a/b?c#d%2F é"])
def test_the_asynchronous_client_has_every_call(server, client, name):
    async def use():
        async with AsyncClient(f"{server.base_url.netloc.decode()}/") as other:
            assert (await other.configure(name, method="knn")).name == name
            first, _ = await other.predict(pictures(1, 2), stream=name)
            assert first.id in await other.suggest(stream=name)
            info = await other.feedback({first.id: np.int64(1)}, stream=name)
            assert info == await other.describe(name) == client.describe(name)
            assert await other.streams(name, limit=1) == [info]
            assert (await other.history(name))[-1].images == 2
            assert await other.model() == client.model()
            await other.forget(name)

    asyncio.run(use())
    with pytest.raises(acclimate.UnknownStreamError):
        client.describe(name)
    assert {n for n in dir(Client) if n[0] != "_"} ^ {
        n for n in dir(AsyncClient) if n[0] != "_"
    } == {"close", "aclose"}


def test_refusals_and_silence_are_errors_that_name_the_cause(client):
    with pytest.raises(RequestError, match="HTTP 422: Unknown method") as raised:
        client.configure(method="magic")
    assert raised.value.status == 422
    with (
        Client(f"127.0.0.1:{find_free_port()}") as lost,
        pytest.raises(RequestError, match="No reply"),
    ):
        lost.model()
    with pytest.raises(acclimate.SettingError, match="not a URL"):
        Client("localhost:port")


@pytest.mark.parametrize("status", [429, 503])
def test_it_waits_as_long_as_it_is_asked_to_and_no_longer_than_allowed(status):
    def refuse(seconds):
        return httpx.Response(status, headers={"Retry-After": seconds}, json={"detail": "Full."})

    flow = exchange(request := httpx.Request("GET", "http://server"), retry_seconds=60)
    assert next(flow) is request
    assert 7 <= flow.send(refuse("7")) < 8
    assert next(flow) is request
    with pytest.raises(RequestError, match="Full"):
        flow.send(refuse("61"))


def test_a_full_queue_delays_the_clients_and_fails_none(tiny_flags, monkeypatch):
    monkeypatch.setenv("ACCLIMATE_API_KEY", "schlüssel")
    images = [saved(picture(seed)) for seed in range(48)]
    with (
        serving(*tiny_flags, "--max-queue", 1) as server,
        Client(str(server.base_url)) as client,
        ThreadPoolExecutor(3) as pool,
    ):
        assert [len(each) for each in pool.map(client.predict, [images] * 3)] == [48] * 3
        assert server.read_metrics()["acclimate_errors_total", "/predict", "429"]


def test_earlier_answers_are_kept_when_the_server_falls_silent():
    flow = Calls("http://user:secret@server", batch_size=1).predict([b"a", b"b"])
    score = {"label": "cat", "class_index": 0, "confidence": 1}
    answer = {"id": "a", **score, "top": [], "source": score, "adapted": score, "shadow": False}
    next(flow)
    flow.send(httpx.Response(200, json={"predictions": [answer]}))
    with pytest.raises(RequestError, match="No reply from http://server ") as raised:
        flow.send(httpx.ReadTimeout("timed out"))
    assert [each.id for each in pickle.loads(pickle.dumps(raised.value)).answered] == ["a"]


def test_the_command_prints_a_table_or_json_lines_and_skips_bad_files(server, labelled_folder):
    (labelled_folder / "dog" / "1\x1b[2J.jpg").write_text("<html>")
    (empty := labelled_folder / "empty").mkdir()
    arguments = "predict", labelled_folder, "gone.jpg", empty, "--stream", "shell"
    arguments += "--url", server.base_url
    table, lines = run(*arguments), run(*arguments, "--json")
    answers = list(map(json.loads, lines.stdout.splitlines()))
    assert [each["file"] for each in answers] == sorted(map(str, labelled_folder.glob("*/*.PNG")))
    for row, answer in zip(table.stdout.splitlines()[1:], answers, strict=True):
        assert row.startswith(answer["file"])
        assert answer["label"] in row
    assert (table.returncode, table.stderr.count("Skipped")) == (1, 3)
    assert "\x1b" not in table.stderr
    assert run("predict", answers[0]["file"], "--url", server.base_url).returncode == 0
