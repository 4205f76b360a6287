"""Runs docs/production.md, with MLServer in the place of Triton: both speak the same protocol."""

import contextlib
import csv
import json
import shlex
import subprocess
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch

import acclimate
from benchmarks.harness import find_free_port, serving, wait_until
from tests.dockerfile import ROOT
from tests.helpers import CLASSES, find_program
from tests.test_docs import find_blocks, run_line
from tests.toy import clustered

PREPROCESSING = acclimate.Preprocessing(size=16)
RUNTIME = """
import numpy as np
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse

class Linear(MLModel):
    async def predict(self, request):
        images = NumpyCodec.decode_input(request.inputs[0])
        own = np.load(self.settings.parameters.uri)
        logits = np.float32(images.reshape(len(images), -1) @ own["weights"] + own["bias"])
        output = NumpyCodec.encode_output("y", logits)
        return InferenceResponse(model_name=self.name, outputs=[output])
"""


def fit(bias):
    """It favours the first class, by this much."""
    crops = torch.stack(list(map(PREPROCESSING.crop, clustered(range(3000, 3060)))))
    means = PREPROCESSING.normaliser()(crops).view(20, 3, -1).mean(0).numpy()
    weights = np.linalg.pinv(means - means.mean(0), rtol=1e-3)
    return weights, np.array([bias, 0, -bias / 2]) - means.mean(0) @ weights


@pytest.fixture
def model_server(tmp_path):
    """Its version 2 has a new class in front of the others."""
    root, (weights, bias), port = tmp_path / "models", fit(0.7), find_free_port()
    added = np.pad(weights, [(0, 0), (1, 0)]), np.array([-5, *fit(0)[1]])
    for version, (own, shift) in {"1": (weights, bias), "2": added}.items():
        (folder := root / version).mkdir(parents=True)
        np.savez(folder / "weights.npz", weights=own, bias=shift)
        (folder / "runtime.py").write_text(RUNTIME)
        settings = {"name": "parts", "implementation": "runtime.Linear"}
        settings["inputs"] = [{"name": "pixels", "datatype": "FP32", "shape": [-1, 3, 16, 16]}]
        settings["parameters"] = {"version": version, "uri": str(folder / "weights.npz")}
        (folder / "model-settings.json").write_text(json.dumps(settings))
    settings = {"host": "127.0.0.1", "http_port": port, "grpc_port": find_free_port()}
    (root / "settings.json").write_text(
        json.dumps(settings | {"parallel_workers": 0, "metrics_endpoint": None})
    )

    def is_ready():
        with contextlib.suppress(httpx.TransportError):
            urls = (f"http://127.0.0.1:{port}/v2/models/parts/versions/{v}/ready" for v in "12")
            return all(httpx.get(url).is_success for url in urls)

    with subprocess.Popen([find_program("mlserver"), "start", root], cwd=root) as process:
        try:
            wait_until(is_ready, 120)
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()


def write_files():
    for name, seeds in {"val": range(1000, 1045), "new-camera": range(256)}.items():
        for seed, image in zip(seeds, clustered(seeds), strict=True):
            (folder := Path(name, CLASSES[seed % 3])).mkdir(parents=True, exist_ok=True)
            image.save(folder / f"{seed}.png")
    Path("labels.txt").write_text("\n".join(CLASSES))
    Path("labels-2.txt").write_text("\n".join(["bird", *CLASSES]))


def label_the_audit(server):
    drawn = server.get("/feedback/suggestions?stream=line-1&purpose=audit&count=30").json()
    labels = [{"name": e["name"], "label": Path(e["name"]).parent.name} for e in drawn["images"]]
    Path("audit.json").write_text(json.dumps({"labels": labels}))


def test_a_model_goes_live_is_retrained_and_is_rolled_back(
    model_server, toy, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ACCLIMATE_GENERIC", toy["generic"])
    monkeypatch.setenv("ACCLIMATE_PRECISION", "fp32")
    write_files()
    script = "".join(block for _, block in find_blocks(ROOT / "docs/production.md"))
    ends, address, server = [], "", None
    with contextlib.ExitStack() as running:
        for line in script.replace("triton:8000", model_server).splitlines():
            if "@audit.json" in line:
                label_the_audit(server)
            if not line.startswith("acclimate serve"):
                run_line(line.replace("localhost:8000", address), address)
                continue
            running.close()
            server = running.enter_context(serving(*shlex.split(line)[2:]))
            address = server.base_url.netloc.decode()
            running.callback(lambda s=server: ends.append(look_at(s)))
    first, retrained, rolled_back = ends
    assert first["stream"]["measured_accuracy"]["gain"]["low"] > 0
    assert [each["stream"]["shadow"] for each in ends] == [False, True, False]
    assert first == rolled_back
    assert retrained["labels"] == first["labels"]
    exported = csv.DictReader(Path("taught.csv").read_text("utf-8-sig").splitlines())
    assert list(exported) == first["labels"]
    assert len(first["labels"]) == 30
    assert len(Path("predictions.jsonl").read_text().splitlines()) == 256


def look_at(server):
    return {"stream": server.get("/streams/line-1").json()} | server.get(
        "/feedback?stream=line-1"
    ).json()
