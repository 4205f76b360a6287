"""Limits, keys, logs and made-up requests, on real server processes."""

import http.client
import json
import socket
from contextlib import ExitStack, closing

import httpx
import pytest

from benchmarks.faults.fuzz import post_damaged_images, run_schemathesis
from benchmarks.harness import command, serving, wait_until
from tests.helpers import files, picture, png_claiming, saved

ALICE, BOB = ({"authorization": f"Bearer {key}"} for key in ("k3y-a", "k3y:b"))
PNG = saved(picture())


@pytest.fixture(scope="module")
def strict(tiny_flags, tmp_path_factory):
    """With named keys, tight limits and a store. Its client is Alice."""
    folder = tmp_path_factory.mktemp("strict")
    flags = ["--max-body-mb", 2, "--max-queued-mb", 2, "--body-seconds", 3, "--state", folder]
    keys = {"ACCLIMATE_API_KEYS": "alice:k3y-a, bob:k3y:b"}
    with (
        (folder / "log").open("w") as log,
        serving(*tiny_flags, *flags, env=keys, log=log) as server,
    ):
        server.headers.update(ALICE)
        server.read_log = (folder / "log").read_text
        yield server


def begin_posting(server, announced, headers=ALICE):
    connection = http.client.HTTPConnection(server.base_url.host, server.base_url.port)
    connection.request("POST", "/predict", b"", {"Content-Length": announced, **headers})
    return closing(connection)


@pytest.mark.parametrize(
    ("announced", "headers", "status", "cause"),
    [(2**21 + 1, ALICE, 413, b"2 MiB"), (9, ALICE, 408, b"3 s"), (9, {}, 401, b"API key")],
)
def test_a_refusal_does_not_wait_for_the_body(strict, announced, headers, status, cause):
    with (
        begin_posting(strict, announced, headers=headers) as posting,
        posting.getresponse() as reply,
    ):
        assert (reply.status, cause in reply.read()) == (status, True)


def test_a_body_of_unannounced_size_is_bounded_too(strict):
    assert strict.post("/predict", content=(bytes(2**20) for _ in range(3))).status_code == 413


def test_only_bytes_that_came_count_and_they_are_freed_when_a_client_leaves(strict):
    def post():
        return strict.post("/predict", content=PNG + bytes(2**20))

    def is_refused_beside(sent):
        with begin_posting(strict, 2**21, headers=ALICE | {"expect": "100-continue"}) as posting:
            assert b"100 Continue" in posting.sock.recv(100)
            posting.send(bytes(sent))
            replies = [post() for _ in range(3)]
        return any(
            "2 MiB of waiting" in each.text and each.headers["retry-after"] for each in replies
        )

    assert not is_refused_beside(1)
    wait_until(lambda: is_refused_beside(2**20))
    wait_until(lambda: post().is_success)


HALF_SENT = [
    b"",
    b"GET /health/live HTTP/1.1\r\nHo",
    b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n1",
]


def connect(server, sent):
    connection = socket.create_connection((server.base_url.host, server.base_url.port), timeout=60)
    connection.sendall(sent)
    return connection


def test_a_client_that_never_finishes_its_headers_is_dropped_and_an_idle_one_is_kept(strict):
    probe = b"GET /health/live HTTP/1.1\r\nHost: localhost\r\n\r\n"
    with connect(strict, probe) as idle, idle.makefile("rb") as replies:
        # In turn, they outlast the 5 s for which uvicorn would keep the idle one.
        for sent in HALF_SENT[:2]:
            with connect(strict, sent) as silent:
                assert silent.recv(1) == b""
        idle.sendall(probe.replace(b"\r\n\r\n", b"\r\nConnection: close\r\n\r\n"))
        assert replies.read().count(b"200 OK") == 2


def test_probes_are_answered_beside_more_silent_clients_than_there_are_descriptors(tiny_flags):
    program = ["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", *command()]
    with serving(*tiny_flags, "--body-seconds", 600, program=program) as server:
        for sent in HALF_SENT:
            with ExitStack() as stack:
                for _ in range(300):
                    stack.enter_context(connect(server, sent))
                assert httpx.get(f"{server.base_url}/health/ready", timeout=60).is_success


@pytest.mark.parametrize(
    ("path", "form", "cause"),
    [
        ("/predict", {"content": b'{"images":' + b"[" * 100_000}, "limit of 16"),
        ("/feedback", {"content": b"[" * 100_000}, "limit of 16"),
        ("/feedback", {"json": {"labels": ["x" * 2**20]}}, "1 MiB"),
        ("/predict", {"json": {"images": [""] * 20_000}}, "512 images"),
        ("/predict", {"files": [("images", png_claiming(8_900))] * 60}, "4,000,000,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_past_a_limit_the_refusal_names_it(strict, path, form, cause):
    reply = strict.post(path, **form)
    assert (reply.status_code, cause in reply.json()["detail"]) == (413, True)


def test_brackets_in_a_string_are_no_nesting(strict):
    reply = strict.post("/feedback", json={"labels": [{"id": '\\"' + "[" * 99, "label": "wolf"}]})
    assert "'wolf' is not one of" in reply.json()["detail"]


def test_real_use_is_within_the_default_limits(server):
    photo = saved(picture(size=(8192, 6144)), "JPEG")
    reply = server.post("/predict?stream=large", files=[("images", photo), *files(*range(255))])
    assert len(reply.json()["predictions"]) == 256


def test_each_named_key_sees_its_own_streams_alone(strict):
    (hers,) = strict.post("/predict?stream=door", files=files(1)).json()["predictions"]
    feedback = {"labels": [{"id": hers["id"], "label": "cat"}]}
    assert strict.get("/streams", headers=BOB).json() == {"streams": []}
    for method, path, body in [
        ("GET", "/streams/door", None),
        ("DELETE", "/streams/door", None),
        ("POST", "/feedback?stream=door", feedback),
        ("GET", "/feedback/suggestions?stream=door", None),
        ("GET", "/export?stream=door", None),
    ]:
        assert strict.request(method, path, json=body, headers=BOB).status_code == 404
        assert strict.request(method, path, headers={"authorization": "x"}).status_code == 401
    strict.post("/predict?stream=door", files=files(2, 3), headers=BOB)
    sizes = [strict.get("/streams/door", headers=key).json()["bank_size"] for key in (ALICE, BOB)]
    assert sizes == [1, 2]


def test_the_log_is_json_with_request_ids_and_without_keys_or_payloads(strict):
    payload, as_json = b"\xff\xd8PIXELS" * 9, {"content-type": "application/json"}
    broken_form = {"content-type": "multipart/form-data; boundary=x"}
    replies = [
        strict.post("/predict", content=payload, headers=as_json | {"x-request-id": "mine-1"}),
        strict.post("/feedback", content=payload, headers=as_json | {"x-request-id": '"} {'}),
        strict.post("/predict", content=payload, headers=broken_form),
    ]
    assert [reply.status_code for reply in replies] == [400] * 3
    ids = [reply.headers["x-request-id"] for reply in replies]
    assert (ids[0], ids[1].isalnum()) == ("mine-1", True)
    wait_until(lambda: ids[-1] in strict.read_log())
    lines = {
        line.get("request_id"): line for line in map(json.loads, strict.read_log().splitlines())
    }
    assert lines["mine-1"].items() >= {"route": "/predict", "status": 400, "owner": "alice"}.items()
    everything = strict.read_log() + "".join(reply.text for reply in replies)
    assert ("PIXELS" in everything, "k3y" in everything) == (False, False)


def test_damaged_images_get_an_answer_or_a_422(strict):
    assert post_damaged_images(strict, each_format=40).keys() == {200, 422}
    assert strict.get("/health/ready").is_success


def test_schemathesis_finds_no_fault(tiny_flags, tmp_path):
    with serving(*tiny_flags, "--state", tmp_path, "--log-level", "warning") as server:
        result = run_schemathesis(server, examples=10)
    assert (result.returncode, "generated" in result.stdout) == (0, True), result.stdout
