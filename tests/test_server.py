"""The HTTP interface, on a real server process."""

import base64
import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from acclimate_service.settings import MAX_IMAGES
from benchmarks.harness import serving
from tests.helpers import CLASSES, files, picture, saved
from tests.toy import clustered_files

PNG = saved(picture())
TEXT = base64.b64encode(PNG).decode()


def test_start_up_prints_a_curl_and_the_probes_answer(server):
    assert f"curl -F images=@photo.jpg {server.base_url}/predict" in server.banner
    assert (
        server.get("/health/live").json() == server.get("/health/ready").json() == {"status": "ok"}
    )
    assert server.get("/model").json()["labels"] == CLASSES


def test_http_answers_as_the_library_does(server, adapter):
    reply = server.post("/predict?stream=twin&top_k=2&explain=true", files=files(1, 2, 3)).json()
    images, names = [picture(seed) for seed in (1, 2, 3)], ["1.png", "2.png", "3.png"]
    expected = adapter.predict(images, top_k=2, explain=True, names=names)

    def leave_out_nulls(pairs):
        return {name: value for name, value in pairs if value is not None}

    predictions = [dataclasses.asdict(each, dict_factory=leave_out_nulls) for each in expected]
    assert reply == {"stream": "twin", "predictions": predictions}


@pytest.mark.parametrize(
    "form",
    [
        {"files": [("images", ("a.jpg", PNG, "image/jpeg"))]},
        {"content": PNG, "headers": {"content-type": "image/png"}},
        {"content": PNG, "headers": {"content-type": "application/x-www-form-urlencoded"}},
        {"content": json.dumps({"images": [TEXT]})},
        {"json": {"images": [TEXT]}},
        {"json": {"images": [f"data:image/png;base64,{TEXT}"]}},
        {"json": {"images": [base64.encodebytes(PNG).decode()]}},
        {"json": {"images": [base64.urlsafe_b64encode(PNG).decode().rstrip("=")]}},
    ],
    ids=lambda form: next(iter(form)),
)
def test_every_form_reads_the_same_image(server, form):
    reply = server.post("/predict", **form).json()
    (expected,) = server.post("/predict", files=files(0)).json()["predictions"]
    assert reply["stream"] == "default"
    assert [each["id"] for each in reply["predictions"]] == [expected["id"]]


def test_bad_images_are_all_named_and_nothing_changes(server):
    bad = [("images", ("empty.jpg", b"")), ("images", ("page.jpg", b"<html>"))]
    response = server.post("/predict?stream=untouched", files=files(1) + bad)
    assert response.status_code == 422
    named = [(image["index"], image["filename"]) for image in response.json()["images"]]
    assert named == [(1, "empty.jpg"), (2, "page.jpg")]
    assert server.get("/streams/untouched").status_code == 404


@pytest.mark.parametrize(
    ("query", "form", "status", "cause"),
    [
        ("", {}, 400, "no images"),
        ("", {"json": {"images": []}}, 400, "no images"),
        ("", {"json": {"images": [TEXT], "stream": "a"}}, 400, "query string"),
        ("", {"json": {"images": ["https://example.com/a.jpg"]}}, 422, "base64"),
        ("", {"content": PNG, "headers": {"content-type": "application/json"}}, 400, "JSON"),
        ("", {"files": [("file", ("a.png", PNG))]}, 400, "`images`"),
        ("", {"files": [("images", (None, "a.png"))]}, 422, "put @"),
        ("", {"files": [("images", ("a", b"x"))] * (MAX_IMAGES + 1)}, 413, str(MAX_IMAGES)),
        ("top_k=0", {"content": PNG}, 422, "top_k"),
        ("straem=a", {"content": PNG}, 422, "straem"),
        ("stream=" + "a" * 129, {"content": PNG}, 422, "128"),
        ("stream=a%0Ab", {"content": PNG}, 422, "printable"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_a_bad_request_gets_a_short_reason(server, query, form, status, cause):
    response = server.post(f"/predict?{query}", **form)
    assert response.status_code == status
    assert cause in response.json()["detail"]
    assert len(response.content) < 400


def test_a_streams_life(server):
    name = "site 1/tür <b>"
    server.post("/predict", params={"stream": name}, files=files(1, 2))
    info = server.get(f"/streams/{name}").json()
    assert (info["name"], info["method"], info["bank_size"]) == (name, "consensus", 2)
    assert info in server.get("/streams").json()["streams"]

    assert server.put(f"/streams/{name}", json={"method": "magic"}).status_code == 422
    changed = server.put(f"/streams/{name}", json={"method": "knn"}).json()
    assert changed == info | {"method": "knn", "overrides": ["method"], "reason": changed["reason"]}
    assert server.delete(f"/streams/{name}").status_code == 204
    assert server.delete(f"/streams/{name}").status_code == 404


@pytest.mark.parametrize(
    ("method", "path", "body", "code"),
    [
        ("GET", "/streams/nobody", {}, "unknown_stream"),
        ("GET", "/thumbnails/stream", {}, "not_found"),
        ("PUT", "/streams/a", {"json": {"guard": "no"}}, "bad_setting"),
        ("PUT", "/streams/a", {"json": {"learner": "magic"}}, "bad_setting"),
        ("POST", "/feedback", {"json": {"labels": [{"id": "a", "label": "?"}]}}, "unknown_label"),
        ("POST", "/predict", {"content": b"text"}, "bad_image"),
        ("POST", "/predict", {}, "bad_request"),
    ],
)
def test_a_refusal_has_a_code(server, method, path, body, code):
    assert server.request(method, path, **body).json()["code"] == code


def test_feedback_is_set_corrected_and_withdrawn(server):
    def predict(**query):
        reply = server.post("/predict", params={"stream": "taught", **query}, files=files(1, 2, 3))
        return reply.json()["predictions"][0]

    def teach(*pairs):
        labels = [{"id": id_, "label": label} for id_, label in pairs]
        return server.post("/feedback?stream=taught", json={"labels": labels})

    before = predict()
    id_ = before["id"]
    assert "neighbours" not in before
    for label, name in (("DOG", "Dog"), (2, CLASSES[2])):
        assert teach((id_, label)).json()["labels"] == 1
        assert predict()["label"] == name
    assert predict(explain=True)["neighbours"][0]["id"] == id_
    suggested = server.get("/feedback/suggestions?stream=taught").json()["ids"]
    assert suggested
    assert id_ not in suggested

    for refused, cause in (
        (teach((id_, "cat"), ("nope", "cat")), "evicted id 'nope'"),
        (teach((id_, "wolf")), "'wolf' is not one of"),
        (teach((id_, "cat"), (id_, "dog")), "two different labels"),
    ):
        assert (refused.status_code, cause in refused.json()["detail"]) == (422, True)
    assert predict()["label"] == CLASSES[2]
    assert server.post("/feedback?stream=nowhere", json={"labels": []}).status_code == 404

    assert teach((id_, None)).json()["labels"] == 0
    assert predict() == before


def test_concurrent_requests_are_batched_and_counted(toy):
    def post(seed):
        url = f"{server.base_url}/predict?stream=busy-{seed % 2}"
        return httpx.post(url, files=clustered_files([seed]), verify=False, timeout=300).json()

    flags = "--model", toy["model"], "--generic", toy["generic"], "--precision", "fp32"
    with serving(*flags) as server, ThreadPoolExecutor(16) as pool:
        answers = [reply["predictions"][0] for reply in pool.map(post, range(192))]
        server.post("/predict")
        metrics = server.read_metrics()

    def read(name, *labels):
        return metrics[f"acclimate_{name}", *labels]

    assert read("images_total") == read("bank_size") == read("batch_size_sum") == 192
    assert read("batch_size_count") < 192
    assert read("requests_total", "POST", "/predict", "200") == 192
    assert read("errors_total", "/predict", "400") == 1
    changed = sum(each["label"] != each["source"]["label"] for each in answers)
    assert read("changed_answers_total") == changed > 0
    assert all(read("stage_seconds_sum", s) > 0 for s in ("decode", "queue", "encode", "label"))
    assert read("queue_depth") == 0


def test_names_and_paths_add_no_series(server):
    def wander(number):
        server.get(f"/nowhere/{number}")
        server.post(f"/predict?stream=s{number}", content=PNG)
        server.delete(f"/streams/s{number}")
        return set(server.read_metrics())

    wander(0)
    assert wander(1) == wander(2)


@pytest.mark.parametrize(
    "header",
    [{"origin": "https://example.com"}, {"host": "example.com"}, {"sec-fetch-site": "cross-site"}],
)
def test_another_site_is_refused(server, header):
    assert server.post("/predict", content=PNG, headers=header).status_code == 403


def test_settings_and_the_key_come_from_the_environment(tiny):
    settings = {
        "MODEL": tiny["model"],
        "GENERIC": tiny["generic"],
        "API_KEY": "k3y",
        "METHOD": "knn",
        "PRECISION": "fp32",
    }
    with serving(env={f"ACCLIMATE_{name}": value for name, value in settings.items()}) as client:
        assert "k3y" not in client.banner
        assert client.get("/health/ready").status_code == 200
        assert client.get("/streams").status_code == 401
        assert client.get("/streams", headers={"authorization": "Bearer no"}).status_code == 401
        assert (
            client.get("/model", headers={"authorization": "Bearer k3y"}).json()["method"] == "knn"
        )
