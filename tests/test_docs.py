"""Runs the docs' commands and examples, on small models, and checks the docs against the code."""

import contextlib
import importlib
import json
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import types

import pytest
import timm
import torch
from click.testing import CliRunner
from torchvision.datasets import Imagenette

import acclimate
from acclimate_service import cli
from benchmarks.harness import save_random_model, serving
from tests.dockerfile import ROOT
from tests.helpers import files, find_program, picture
from tests.test_deploy import SECRETS
from tests.test_other_runtimes import export

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
# tests/test_guide.py runs the guide.
RUN_HERE = [page for page in PAGES if page.name != "production.md"]
CLASSES = ["beagle", *Imagenette._WNID_TO_CLASS]
# These need a Docker engine or Kubernetes; and tests/test_ray.py runs the Ray application.
NOT_RUN = ("docker build", "kubectl", "export ", "serve run")


def find_blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_random_model("test_resnet", tmp_path_factory.mktemp("docs") / "model", CLASSES)


@pytest.fixture(scope="module")
def server(model, tiny):
    with serving("--model", model, "--generic", tiny["generic"], "--precision", "fp32") as running:
        yield running


@pytest.fixture(scope="module")
def sample_files(model, tmp_path_factory):
    """Those that the docs speak of."""
    folder = tmp_path_factory.mktemp("samples")
    (folder / "my-model").symlink_to(model)
    (folder / "photos").mkdir()
    for seed, name in enumerate(["photo.jpg", "a.jpg", "b.png", "photos/c.jpg"]):
        picture(seed).save(folder / name)
    for name in ("day", "night", "val", "labelled", "new-camera"):
        (folder / name / "beagle").mkdir(parents=True)
        for seed in range(64 if name == "new-camera" else 2):
            picture(seed).save(folder / f"{name}/beagle/{seed}.png")
    (folder / "list.csv").write_text("path\na.jpg\nb.png")
    (folder / "labels.txt").write_text("\n".join(CLASSES))
    torch.save(
        timm.create_model("resnet18", num_classes=len(CLASSES)).state_dict(), folder / "w.pth"
    )
    export(
        timm.create_model("test_resnet", num_classes=len(CLASSES)),
        torch.zeros(1, 3, 64, 64),
        folder / "model.onnx",
    )
    return folder


@pytest.fixture
def reader(sample_files, model, tiny, server, imagenette, tmp_path, monkeypatch):
    """In a copy of the sample files. Returns the values of the docs' placeholders."""
    monkeypatch.chdir(shutil.copytree(sample_files, tmp_path / "reader", symlinks=True))

    # The small models have random weights.
    monkeypatch.setenv("ACCLIMATE_CHECK_REFERENCE", "0")
    small = {"generic": tiny["generic"], "precision": "fp32"}
    for name, value in (small | {"model": model}).items():
        monkeypatch.setenv(f"ACCLIMATE_{name.upper()}", value)
    for name, value in small.items():
        monkeypatch.setitem(acclimate.options.Options.__init__.__kwdefaults__, name, value)
    # So that the method which an example adds is removed again.
    monkeypatch.setitem(acclimate.options.METHODS, "generic-knn", "")
    (seen,) = server.post("/predict?stream=door-3", files=files(9)).json()["predictions"]
    address = server.base_url.netloc.decode()
    return {"localhost:8000": address, "5f0c...": seen["id"], "resnet50.a1_in1k": model}


def run_acclimate(arguments, address):
    if arguments[0] == "serve":
        with serving(*arguments[1:]) as started:
            assert started.post("/predict", files=files(1)).is_success
        return
    env = {
        "ACCLIMATE_URL": address if arguments[0] in ("predict", "labels") else None,
        "ACCLIMATE_ADAPT_EPOCHS": "1",
    }
    result = CliRunner().invoke(
        cli.acclimate, arguments, env=env, auto_envvar_prefix="ACCLIMATE", catch_exceptions=False
    )
    assert result.exit_code == 0, result.output


def check_benchmark(module, arguments):
    """They take up to an hour, so only their arguments are parsed."""
    found = importlib.import_module(module)
    command = (
        importlib.import_module(f"{module}.__main__") if hasattr(found, "__path__") else found
    ).main
    if hasattr(command, "commands"):
        command = command.commands[arguments.pop(0)]
    with contextlib.chdir(ROOT):
        command.make_context(module, ["." if each == "DIR" else each for each in arguments])


def run_line(line, address):
    match shlex.split(line.removeprefix(".venv/bin/"), comments=True):
        case ["acclimate", *arguments]:
            run_acclimate(arguments, address)
        case ["curl" | "echo", *_]:
            script = f'curl() {{ command curl --fail-with-body -sS "$@"; }}; {line}'
            subprocess.run(["bash", "-c", script], check=True)
        case ["make", *arguments]:
            planned = subprocess.check_output(
                ["make", "-n", "--no-print-directory", "ARGS=", *arguments], cwd=ROOT, text=True
            )
            if arguments[0] == "serve":
                run_line(planned.splitlines()[-1], address)
        case ["docker", "compose", *flags, "up"]:
            program = find_program("docker-compose")
            subprocess.run([program, *flags, "config", "-q"], cwd=ROOT, env=SECRETS, check=True)
        case ["source", ".venv/bin/activate"]:
            assert "$(PYTHON) -m venv .venv" in (ROOT / "Makefile").read_text()
        case ["pip", "install", "-e", target]:
            project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
            assert set(re.findall(r"\w+", target)) <= project["optional-dependencies"].keys()
        case ["python", "-m", module, *arguments]:
            check_benchmark(module, arguments)
        case _:
            assert line.startswith(NOT_RUN)


@pytest.mark.parametrize("page", list(filter(find_blocks, RUN_HERE)), ids=lambda page: page.name)
def test_a_pages_commands_and_examples_work(page, reader, monkeypatch):
    for language, block in find_blocks(page):
        for placeholder, value in reader.items():
            block = block.replace(placeholder, value)
        if language == "python":
            monkeypatch.setitem(sys.modules, "example", module := types.ModuleType("example"))
            exec(block, vars(module))
        elif language == "sh":
            for line in block.splitlines():
                run_line(line, reader["localhost:8000"])
        elif language == "json":
            assert json.loads(block)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_named_benchmarks_exist(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.is_file()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
            ]
    for line in re.findall(r"`(python -m benchmarks[\w.]* [^`]*)`", page.read_text()):
        run_line(line, "")


def test_every_option_route_and_metric_is_documented(server):
    def read(*names):
        return "".join((ROOT / "docs" / f"{name}.md").read_text() for name in names)

    assert [
        each.opts for each in cli.serve.params if f"`{each.opts[0]}`" not in read("settings")
    ] == []
    routes = server.get("/openapi.json").json()["paths"]
    assert [path for path in routes if path not in read("api", "open-inference")] == []
    metrics = re.findall(r"^# TYPE (acclimate_\w+)", server.get("/metrics").text, re.MULTILINE)
    assert [
        name for name in metrics if name not in read("operations") and not name.endswith("_created")
    ] == []
