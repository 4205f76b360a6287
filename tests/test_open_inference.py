"""The Open Inference Protocol, through NVIDIA's own client."""

import base64
import json
from contextlib import closing

import numpy as np
import pytest
import tritonclient.http as triton
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.utils import InferenceServerException

from tests.helpers import picture, pictures, saved

INFER = "/v2/models/acclimate/infer"
FILES = [saved(picture(seed)) for seed in (1, 2, 3)]
TEXT = base64.b64encode(FILES[0]).decode()
TENSOR = {"name": "images", "datatype": "BYTES", "shape": [1], "data": [TEXT]}


@pytest.fixture
def client(server):
    with closing(triton.InferenceServerClient(server.base_url.netloc.decode())) as opened:
        yield opened


def as_input(files, shape=(-1,), binary=True):
    elements = np.array(files if binary else list(map(base64.b64encode, files)), object)
    elements = elements.reshape(shape)
    tensor = triton.InferInput("images", list(elements.shape), "BYTES")
    return [tensor.set_data_from_numpy(elements, binary_data=binary)]


def test_health_and_metadata(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("acclimate", "1")
    assert not client.is_model_ready("other")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    declared = client.get_model_metadata("acclimate")["outputs"]
    returned = client.infer("acclimate", as_input(FILES)).get_response()["outputs"]
    assert [(o["name"], o["datatype"]) for o in returned] == [
        (o["name"], o["datatype"]) for o in declared
    ]


@pytest.mark.parametrize("binary_in", [True, False])
@pytest.mark.parametrize("binary_out", [True, False])
def test_it_answers_as_the_library_does(client, adapter, binary_in, binary_out):
    names = ["label", "class_index", "confidence", "id"]
    result = client.infer(
        "acclimate",
        as_input(FILES, (-1, 1) if binary_out else (-1,), binary_in),
        model_version="1",
        outputs=[triton.InferRequestedOutput(name, binary_data=binary_out) for name in names],
        request_id="r-1",
        parameters={"stream": f"v2-{binary_in}-{binary_out}"},
    )
    assert result.get_response()["id"] == "r-1"
    expected = adapter.predict(pictures(1, 2, 3))
    for name in names:
        found = [e.decode() if isinstance(e, bytes) else e for e in result.as_numpy(name).tolist()]
        assert found == pytest.approx([getattr(each, name) for each in expected])


@pytest.mark.parametrize("sequence", [4711, "gate/ü"])
def test_a_sequence_is_a_stream_and_outlives_its_end(client, server, sequence):
    client.infer("acclimate", as_input(FILES[:2]), sequence_id=sequence, sequence_start=True)
    client.infer("acclimate", as_input(FILES[2:]), sequence_id=sequence, sequence_end=True)
    assert server.get(f"/streams/{sequence}").json()["bank_size"] == 3
    assert server.read_metrics()[
        "acclimate_requests_total", "POST", "/v2/models/{name}/infer", "200"
    ]


def test_it_can_answer_without_learning(client, server):
    client.infer("acclimate", as_input(FILES), parameters={"stream": "v2-test", "learn": False})
    assert server.get("/streams/v2-test").status_code == 404


def test_the_client_shows_the_cause_of_an_error(client):
    with pytest.raises(InferenceServerException, match="image 1: not a JPEG"):
        client.infer("acclimate", as_input([FILES[0], b"<html>"]))
    with pytest.raises(InferenceServerException, match="named acclimate"):
        client.infer("resnet", as_input(FILES))
    with pytest.raises(InferenceServerException, match="without compression"):
        client.infer("acclimate", as_input(FILES), request_compression_algorithm="gzip")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"inputs": []}, "one input"),
        ({"inputs": [TENSOR | {"datatype": "FP32"}]}, "BYTES"),
        ({"inputs": [TENSOR | {"datatype": "FP32", "data": [0.5] * 20_000}]}, "BYTES"),
        ({"inputs": [TENSOR | {"shape": [2]}]}, "shape [2]"),
        ({"inputs": [TENSOR | {"data": ["%"]}]}, "base64"),
        ({"inputs": [TENSOR | {"parameters": {"binary_data_size": 9}}]}, "0 bytes follow"),
        ({"outputs": [{"name": "logits"}]}, "Unknown output"),
        ({"parameters": {"straem": "a"}}, "straem"),
        ({"parameters": {"stream": "a", "sequence_id": 1}}, "differ"),
        ({"parameters": {"stream": ""}}, "printable"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_the_protocols_error(server, change, cause):
    response = server.post(INFER, json={"inputs": [TENSOR]} | change)
    assert response.is_client_error
    assert cause in response.json()["error"]


def test_refusals_from_outside_the_route_are_in_the_protocols_form_too(server):
    foreign = server.post(INFER, headers={"origin": "https://example.com"})
    for response in (server.get("/v2/nothing"), server.get(INFER), foreign):
        assert list(response.json()) == ["error"]


@given(st.binary(max_size=12), st.integers(-3, 3))
def test_no_binary_data_fails_the_server(server, binary, error_in_length):
    tensor = TENSOR | {"data": [], "parameters": {"binary_data_size": len(binary)}}
    text = json.dumps({"inputs": [tensor]}).encode()
    headers = {"Inference-Header-Content-Length": str(len(text) + error_in_length)}
    assert server.post(INFER, content=text + binary, headers=headers).status_code in (400, 422)
