"""A model that runs elsewhere: with the caller, or on a server of the Open Inference Protocol."""

import base64
import contextlib
import io
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
import tritonclient.http as triton
from click.testing import CliRunner
from PIL import Image

import acclimate
from acclimate_service import cli
from benchmarks.harness import load_model, serving
from tests.helpers import CLASSES, files, pictures, saved
from tests.test_open_inference import as_input
from tests.toy import clustered

IMAGES = clustered(range(160))


@pytest.fixture(scope="module")
def source(toy):
    return load_model(toy["model"])


@torch.no_grad()
def score(source, images):
    crops = torch.stack(list(map(source.preprocessing.crop, images)))
    return source.network(source.preprocessing.normaliser()(crops))[0]


def list_answers(predictions):
    assert any(each.changed for each in predictions)
    return [(each.source.label, each.label) for each in predictions]


@pytest.fixture(scope="module")
def hosted(toy):
    return list_answers(acclimate.Adapter(**toy, precision="fp32").predict(IMAGES))


@pytest.fixture(scope="module")
def external(toy, tmp_path_factory):
    (labels := tmp_path_factory.mktemp("external") / "labels.txt").write_text("\n".join(CLASSES))
    flags = ["--labels", labels, "--generic", toy["generic"], "--precision", "fp32"]
    with serving("--model", "external", *flags) as server:
        yield server


def test_the_callers_scores_give_the_hosted_models_answers(durable, toy, source, hosted):
    logits, options = score(source, IMAGES), {"labels": CLASSES, "generic": toy["generic"]}
    with durable(model="external", **options) as adapter:
        assert list_answers(adapter.predict(IMAGES, logits=logits)) == hosted
        adapter.configure("shadow", shadow=True)
        found = adapter.predict(IMAGES, stream="shadow", probabilities=logits.softmax(1).tolist())
        assert [e.confidence for e in found] == pytest.approx(logits.softmax(1).amax(1).tolist())
        (again,) = adapter.predict(IMAGES[0], stream="shadow", logits=[0, 0, 40])
        assert (
            adapter.manager.pool.streams["", "shadow"].bank.logits[0].argmax()
            == again.class_index
            == 2
        )
    with durable(model="external", **options) as adapter:
        assert adapter.describe().bank_size == 160
    with (
        pytest.raises(acclimate.StateError, match="other weights"),
        durable(model="external", model_version="2", **options),
    ):
        pass


def test_every_way_of_sending_scores(external, source, hosted):
    logits = score(source, IMAGES).numpy()
    with acclimate.Client(str(external.base_url), batch_size=512) as client:
        assert list_answers(client.predict(IMAGES, logits=logits)) == hosted
    texts = [base64.b64encode(saved(each)).decode() for each in pictures(1, 2)]
    for body in (
        {"json": {"images": texts, "logits": [[0, 3, 0], [0, 0, 3]]}},
        {"files": files(1, 2), "data": {"logits": ["0,3,0", "[0, 0, 3]"]}},
        {"files": files(1, 2), "data": {"probabilities": "[[0, 1, 0], [0.1, 0, 0.9]]"}},
    ):
        reply = external.post("/predict?stream=ways", **body).json()
        assert [each["source"]["class_index"] for each in reply["predictions"]] == [1, 2]
    with contextlib.closing(triton.InferenceServerClient(external.base_url.netloc.decode())) as oip:
        for is_binary in (True, False):
            scores = triton.InferInput("logits", [1, 3], "FP32")
            scores.set_data_from_numpy(np.float32([[0, 5, 0]]), is_binary)
            result = oip.infer("acclimate", [scores, *as_input([saved(IMAGES[0])])])
            assert result.as_numpy("source_class_index").tolist() == [1]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({}, "send either its logits or its probabilities"),
        ({"logits": "[1, 2]"}, "a list of 3 numbers"),
        ({"logits": '["a", "b", "c"]'}, "holds something else"),
        ({"logits": "[NaN, 1, 2]"}, "finite"),
        ({"logits": "[0.2, 0.7, 0.1]"}, "send them as probabilities"),
        ({"logits": "one, two"}, "JSON list"),
        ({"probabilities": "[20, 70, 10]"}, "sum to 1"),
    ],
)
def test_bad_scores_are_refused_and_change_nothing(external, data, cause):
    reply = external.post("/predict?stream=refused", files=files(1), data=data)
    assert (reply.status_code, reply.json()["code"]) == (422, "bad_scores")
    assert cause in reply.json()["detail"]
    assert external.get("/streams/refused").status_code == 404


def test_a_hosted_model_takes_no_scores(adapter):
    with pytest.raises(acclimate.ScoresError, match="--model external"):
        adapter.predict(pictures(1), logits=[[1, 2, 3]])


def test_a_csv_brings_an_external_models_scores(external, toy, source, tmp_path):
    rows = [f"path;label;{';'.join(f'p_{name}' for name in CLASSES)}"]
    for at, shares in enumerate(score(source, IMAGES).softmax(1).tolist()):
        IMAGES[at].save(tmp_path / f"{at}.png")
        rows.append(
            f"{at}.png;{at % 3};" + ";".join(f"{each:.4f}" for each in shares).replace(".", ",")
        )
    (listing := tmp_path / "l.csv").write_text("\n".join(rows))
    (plain := tmp_path / "plain.csv").write_text("\n".join(row.rsplit(";", 3)[0] for row in rows))

    def invoke(*line):
        line = [*map(str, line), "--url", str(external.base_url)]
        return CliRunner().invoke(cli.acclimate, line, catch_exceptions=False).stdout

    accuracy = json.loads(invoke("replay", listing, "--json", "-"))["overall"]["accuracy"]
    assert accuracy["adapted"] > accuracy["source"] + 5
    assert len(invoke("predict", listing, "--json", "--stream", "csv").splitlines()) == 160
    with pytest.raises(acclimate.SettingError, match="a column of its scores"):
        invoke("replay", plain)
    for path, expected in ((listing, pytest.approx(accuracy["source"] / 100)), (plain, None)):
        adapter = acclimate.Adapter(
            "external", labels=CLASSES, generic=toy["generic"], precision="fp32", reference=path
        )
        assert adapter.model().reference.accuracy == expected
        others = clustered(range(300, 364))
        assert list_answers(adapter.predict(others, logits=score(source, others)))


@contextlib.contextmanager
def faulty_server(source, datatype):
    """Speaks the binary extension, as Triton does. `fault` changes its next answers."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            shape = [-1, 1] if datatype == "BYTES" else [-1, *source.preprocessing.size, 3]
            self.reply(
                {
                    "/v2": {"extensions": ["binary_tensor_data", "model_configuration"]},
                    "/v2/models/m": {
                        "versions": ["2", "10"],
                        "inputs": [{"name": "x", "datatype": datatype, "shape": shape}],
                    },
                    "/v2/models/m/versions/10/config": {"max_batch_size": 5},
                }[self.path]
            )

        def do_POST(self):
            body = io.BytesIO(self.rfile.read(int(self.headers["content-length"])))
            head = json.loads(body.read(int(self.headers["inference-header-content-length"])))
            shape = head["inputs"][0]["shape"]
            assert (self.path, shape[0] <= 5) == ("/v2/models/m/versions/10/infer", True)
            if datatype == "BYTES":
                sent = (body.read(int.from_bytes(body.read(4), "little")) for _ in range(shape[0]))
                scores = score(
                    source, [Image.open(io.BytesIO(each)).convert("RGB") for each in sent]
                )
            else:
                pixels = torch.tensor(np.frombuffer(body.read(), "<f4").reshape(shape))
                scores = source.network(pixels.permute(0, 3, 1, 2))[0].detach()
            scores = host.fault(scores)
            output = {"name": "y", "datatype": "FP32", "shape": list(scores.shape)}
            self.reply({"outputs": [output | {"data": scores.flatten().tolist()}]})

        def reply(self, content):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as host:
        host.fault, host.handle_error = lambda scores: scores, lambda *_: None
        host.url = f"http://user:secret@127.0.0.1:{host.server_port}/v2/models/m"
        threading.Thread(target=host.serve_forever).start()
        try:
            yield host
        finally:
            host.shutdown()


def test_a_server_that_takes_files_gets_them_as_they_came(toy, source, hosted):
    with faulty_server(source, "BYTES") as host:
        adapter = acclimate.Adapter(
            host.url, labels=CLASSES, generic=toy["generic"], precision="fp32"
        )
        assert list_answers(adapter.predict(IMAGES)) == hosted
    assert (adapter.model().model, adapter.model().weights) == ("m", "version 10")


def test_a_failing_model_server_is_named_and_harms_nothing(toy, source, tmp_path):
    faults = {
        "did not answer within 3 s": lambda scores: time.sleep(4),
        "gave 2 scores for an image, and not 3": lambda scores: scores[:, :2],
        "gave the shape [1, 3] for 2 images": lambda scores: scores[:1],
        "not finite": lambda scores: scores / 0,
        "cannot be reached": lambda scores: 1 / 0,
    }
    flags = ["--preprocessing", json.dumps(source.preprocessing.describe()), "--model-timeout", 3]
    flags += ["--generic", toy["generic"], "--precision", "fp32"]
    with faulty_server(source, "FP32") as host, serving("--model", host.url, *flags) as server:
        healthy = server.post("/predict", files=files(1, 2)).json()["predictions"]
        expected = score(source, pictures(1, 2)).softmax(1).amax(1).tolist()
        assert [each["source"]["confidence"] for each in healthy] == pytest.approx(
            expected, abs=1e-4
        )
        before = server.get("/streams/default").json()
        for cause, host.fault in faults.items():
            reply = server.post("/predict", files=files(3, 4))
            assert (reply.status_code, reply.json()["code"]) == (502, "model_server_failed")
            assert cause in reply.json()["detail"]
        assert server.get("/streams/default").json() == before
        assert server.get("/health/ready").is_success
        host.fault = lambda scores: scores
        assert server.post("/predict", files=files(3)).is_success
        assert "secret" not in server.banner + server.get("/model").text
