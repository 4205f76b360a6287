import socket
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.harness import serving
from tests.helpers import files, run


@pytest.mark.parametrize(
    "command", [[], ["serve"], ["replay"], ["adapt"], ["predict"], ["download"]]
)
def test_help_does_not_import_torch(command):
    result = run(*command, "--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "Usage: acclimate" in result.stdout
    assert "click" in result.stderr
    assert "torch" not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "env", "advice"),
    [
        (["--model", "resnet5O"], {}, "such as resnet50"),
        ([], {"ACCLIMATE_METHOD": "magic"}, "consensus"),
        ([], {"ACCLIMATE_API_KEYS": "secret"}, "name:key"),
        (["--host", "0.0.0.0"], {}, "ACCLIMATE_API_KEY"),
    ],
)
def test_a_wrong_setting_ends_in_one_sentence(arguments, env, advice):
    result = run("serve", "--port", 0, *arguments, env=env)
    assert result.returncode != 0
    assert "Traceback" not in result.stderr
    assert advice in result.stderr.splitlines()[-1]


def test_a_port_in_use_is_found_before_any_model_loads():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run("serve", "--port", taken.getsockname()[1], "--model", "no-such-model")
    assert "choose another --host or --port" in result.stderr


def test_the_wheel_serves_from_outside_the_checkout(tmp_path, tiny_flags, monkeypatch):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    root = Path(__file__).parents[1]
    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path, root], check=True)
    monkeypatch.chdir(tmp_path / "bin")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    where = "import acclimate as a, acclimate_service as s; print(a.__file__, s.__file__)"
    assert (
        subprocess.check_output([sys.executable, "-c", where], text=True).count(str(tmp_path)) == 2
    )
    with serving(*tiny_flags, program=[tmp_path / "bin" / "acclimate"]) as client:
        assert len(client.post("/predict", files=files(1)).json()["predictions"]) == 1
        assert client.get("/assets/main.js").is_success
