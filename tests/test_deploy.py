"""All that can be proved of the deployment with no Docker engine."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import pytest
import yaml
from click.testing import CliRunner
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version
from torchvision.datasets import Imagenette

from acclimate_service import cli
from benchmarks.harness import find_free_port, save_random_model, serving, wait_until
from tests import dockerfile
from tests.dockerfile import ROOT
from tests.helpers import files, find_program

SECRETS = {"ACCLIMATE_API_KEY": "k3y", "REDIS_PASSWORD": "p@ss/w#rd %41", "GRAFANA_PASSWORD": "g"}


def compose(*flags, env=SECRETS, env_file=os.devnull):
    line = [
        find_program("docker-compose"),
        "--env-file",
        env_file,
        "-f",
        "docker-compose.yml",
        *flags,
    ]
    line += ["--profile", "loadtest", "config", "--format", "json"]
    return subprocess.run(line, cwd=ROOT, env=env, capture_output=True, text=True)


def read_services(*flags, **options):
    return json.loads(compose(*flags, **options).stdout)["services"]


@contextmanager
def running(*line):
    with subprocess.Popen(list(map(str, line)), stdout=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.terminate()


def test_compose_publishes_little_and_its_variant_needs_no_gpu():
    services, on_cpu = read_services(), read_services("-f", "deploy/compose.cpu.yml")
    published = {name: each["ports"] for name, each in services.items() if "ports" in each}
    assert {(name, port["host_ip"]) for name, ports in published.items() for port in ports} == {
        ("acclimate", "127.0.0.1"),
        ("grafana", "127.0.0.1"),
    }
    # Earlier releases can be made to run code through Lua, or through RESTORE.
    assert Version(re.search(r"[\d.]+", services["redis"]["image"])[0]) >= Version("7.4.10")
    assert "nvidia" in json.dumps(services)
    assert not re.search("gpu|cuda", json.dumps(on_cpu))
    assert services["acclimate"]["environment"]["ACCLIMATE_DEVICE"] == "cuda"
    for each in (*services.values(), *on_cpu.values()):
        mounts = [volume for volume in each["volumes"] if volume["type"] == "bind"]
        assert all(Path(volume["source"]).exists() for volume in mounts)
        if "build" in each:
            assert dict(dockerfile.read_steps(each["build"]["target"]))["USER"] == "1000"


@pytest.mark.parametrize("missing", SECRETS)
def test_there_is_no_default_secret(missing):
    result = compose(env=SECRETS | {missing: ""})
    assert (result.returncode, missing in result.stderr) == (1, True)


def test_make_writes_new_secrets_once(tmp_path):
    written = []
    for folder in (tmp_path / "a", tmp_path / "a", tmp_path / "b"):
        folder.mkdir(exist_ok=True)
        subprocess.run(["make", "-sf", ROOT / "Makefile", ".env"], cwd=folder, check=True)
        written.append(read_services(env={}, env_file=folder / ".env")["acclimate"]["environment"])
    assert written[0] == written[1] != written[2]
    assert (tmp_path / "a/.env").stat().st_mode & 0o077 == 0


def test_the_alert_rules_pass_their_tests():
    line = [find_program("promtool"), "test", "rules", ROOT / "deploy/prometheus/alerts_test.yml"]
    subprocess.run(line, check=True)


def test_the_workflow_is_valid():
    subprocess.run([find_program("actionlint"), ROOT / ".github/workflows/ci.yml"], check=True)


def test_the_pins_cover_all_that_the_images_install():
    lines = (ROOT / "deploy/constraints.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    wanted = [each for name in extras.keys() - {"dev", "benchmarks"} for each in extras[name]]
    for requirement in map(Requirement, project["dependencies"] + wanted):
        assert pins[canonicalize_name(requirement.name)] in requirement.specifier


def test_a_download_is_whole_or_absent_and_overwrites_nothing(imagenette, tmp_path):
    def download(folder):
        return CliRunner().invoke(cli.acclimate, ["download", str(folder)])

    assert "40 images" in download(tmp_path / "new/set").output
    imagenette.write_bytes(b"cut off")
    assert "40 images" in download(tmp_path / "new/set").output
    assert "Cannot download" in str(download(tmp_path / "new/other").exception)
    assert "never overwritten" in str(download(tmp_path).exception)
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["set"]


def start_prometheus(stack, service, target, folder):
    """With the shipped files and flags. Only the addresses, paths and interval are this test's."""
    shutil.copytree(service["volumes"][0]["source"], folder)
    config = yaml.safe_load((folder / "prometheus.yml").read_text())
    (job,) = config["scrape_configs"]
    assert job["static_configs"] == [{"targets": ["acclimate:8000"]}]
    assert job["authorization"]["credentials_file"] == service["secrets"][0]["target"]
    (folder / "key").write_text(SECRETS["ACCLIMATE_API_KEY"])
    job |= {"static_configs": [{"targets": [target]}], "scrape_interval": "1s"}
    job["authorization"]["credentials_file"] = str(folder / "key")
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    flags = [
        flag.replace("=/etc/prometheus", f"={folder}").replace("=/prometheus", f"={folder}/db")
        for flag in service["command"]
    ]
    address = f"127.0.0.1:{find_free_port()}"
    stack.enter_context(
        running(find_program("prometheus"), *flags, f"--web.listen-address={address}")
    )

    def query(expression):
        try:
            reply = httpx.get(f"http://{address}/api/v1/query", params={"query": expression})
        except httpx.TransportError:
            return []
        found = reply.json()["data"]["result"] if reply.is_success else []
        return [each for each in found if each["value"][1] != "NaN"]

    return query


def test_the_stack_runs_on_its_own_settings_and_fills_the_dashboard(imagenette, tiny, tmp_path):
    services, port = read_services("-f", "deploy/compose.cpu.yml"), find_free_port()
    model = save_random_model("test_resnet", tmp_path / "model", list(Imagenette._WNID_TO_CLASS))
    env = services["acclimate"]["environment"]
    # The estimates and the drift from a reference need one.
    env["ACCLIMATE_REFERENCE"] = str(tmp_path / "imagenette2-320/val")
    env["ACCLIMATE_CHECK_REFERENCE"] = "0"
    env["ACCLIMATE_STATE"] = env["ACCLIMATE_STATE"].replace("redis:6379", f"127.0.0.1:{port}")
    redis = services["redis"]
    ping = [*redis["healthcheck"]["test"][1:-1], "-p", str(port), "ping"]
    with ExitStack() as stack:
        stack.enter_context(
            running(*redis["command"], "--port", port, "--bind", "127.0.0.1", "--dir", tmp_path)
        )
        wait_until(
            lambda: not subprocess.run(ping, env=os.environ | redis["environment"]).returncode
        )
        assert subprocess.run(ping).returncode
        log = stack.enter_context((tmp_path / "log").open("w"))
        flags = "--model", model, "--generic", tiny["generic"], "--precision", "fp32"
        server = stack.enter_context(serving(*flags, env=env, log=log))
        check = [sys.executable, *dockerfile.read_command("cpu", "HEALTHCHECK")[1:]]
        assert not subprocess.run(
            check, env={"ACCLIMATE_PORT": str(server.base_url.port)}
        ).returncode
        assert subprocess.run(check, env={"ACCLIMATE_PORT": str(port)}).returncode
        address = server.base_url.netloc.decode()
        query = start_prometheus(stack, services["prometheus"], address, tmp_path / "prometheus")
        wait_until(lambda: query("acclimate_ready"))

        loadtest = services["loadtest"]
        settings = loadtest["environment"] | {"ACCLIMATE_URL": address}
        for line in loadtest["command"][-1].replace("/data", str(tmp_path)).split("&&"):
            result = CliRunner().invoke(cli.acclimate, shlex.split(line)[1:], env=settings)
            assert result.exit_code == 0
        assert "errors      0 in" in result.output

        dashboard = json.loads((ROOT / "deploy/grafana/dashboards/acclimate.json").read_text())
        expressions = [each["expr"] for panel in dashboard["panels"] for each in panel["targets"]]
        server.headers = {"authorization": f"Bearer {SECRETS['ACCLIMATE_API_KEY']}"}
        # A rate needs its counter to rise between two scrapes.
        wait_until(lambda: query('acclimate_stream_measured_accuracy{stream="loadtest"}'))
        server.post("/predict?stream=loadtest", files=files(*range(100, 164)))
        for expression in expressions:
            filled = expression.replace("$__rate_interval", "5m").replace("$stream", ".*")
            wait_until(lambda filled=filled: query(filled), 20)
        rules = (ROOT / "deploy/prometheus/alerts.yml").read_text()
        for name in set(re.findall(r"acclimate_\w+", rules)):
            wait_until(lambda name=name: query(name), 20)
    assert '"level": "warning"' not in (tmp_path / "log").read_text()


@pytest.mark.image
@pytest.mark.parametrize("target", ["cpu", "gpu", "ray"])
def test_an_images_steps_and_command_work_in_a_clean_environment(target, tiny, tmp_path):
    """All but the steps that need root: apt-get and useradd."""
    app, scripts = tmp_path / "app", tmp_path / "venv/bin"
    subprocess.run([sys.executable, "-m", "venv", scripts.parent], check=True)
    path = {"PATH": f"{scripts}:{os.environ['PATH']}"}
    app.mkdir()
    for instruction, arguments in dockerfile.read_steps(target):
        if instruction == "COPY":
            *sources, destination = arguments.split()
            for source in sources:
                (shutil.copytree if (ROOT / source).is_dir() else shutil.copy)(
                    ROOT / source, app / destination
                )
        elif instruction == "RUN" and arguments.startswith("pip"):
            subprocess.run(arguments, shell=True, check=True, cwd=app, env=os.environ | path)
    env = {
        name: value.replace("/data", str(tmp_path / "data")).replace("/app", str(app))
        for name, value in dockerfile.read_environment(target).items()
    }
    env |= path | {"ACCLIMATE_API_KEY": "k3y", "ACCLIMATE_STATE": "", "ACCLIMATE_CACHE": ""}
    env |= {f"ACCLIMATE_{name.upper()}": value for name, value in tiny.items()}
    program, command = dockerfile.read_command(target, "CMD")
    assert command == "serve"
    with serving("--search", "faiss", program=[scripts / program], env=env) as server:
        check = dockerfile.read_command(target, "HEALTHCHECK")
        subprocess.run(check, check=True, env=env | {"ACCLIMATE_PORT": str(server.base_url.port)})
        reply = server.post("/predict", files=files(1), headers={"authorization": "Bearer k3y"})
        assert (reply.is_success, str(tmp_path / "data") in server.banner) == (True, True)
    if target == "ray":
        program = "from deploy.ray_serve.app import build; build({})"
        env["ACCLIMATE_STATE"] = "redis://redis"
        subprocess.run(["python", "-c", program], check=True, cwd=tmp_path, env=env)
    shutil.rmtree(scripts.parent)
