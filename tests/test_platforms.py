"""Clusters, containers, other Pythons and other GPUs, as far as they can be staged here."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata

import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from torch import nn

import acclimate
from acclimate.engines.devices import choose_device, full_fp32
from acclimate_service import cli
from tests.dockerfile import ROOT
from tests.helpers import DEVICES, TOY_PREPROCESSING, pictures, toy_module

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize(("value", "port"), [("tcp://10.96.0.7:80", 8000), ("9000", 9000)])
def test_the_variable_that_kubernetes_sets_for_a_service_is_no_port(value, port, monkeypatch):
    monkeypatch.setenv("ACCLIMATE_PORT", value)
    assert cli.read_environment().port == port


def test_every_pool_keeps_to_a_containers_cpu_quota(tiny):
    program = """
import builtins, io, os, sys, torch, acclimate
from acclimate.engines.cores import divide_cores

QUOTA, real_open, exists = "/sys/fs/cgroup/cpu.max", open, os.path.exists
builtins.open = lambda path, *a, **k: (
    io.StringIO("200000 100000") if path == QUOTA else real_open(path, *a, **k)
)
os.path.exists = lambda path: path == QUOTA or exists(path)
os.cpu_count, os.sched_getaffinity = lambda: 64, lambda process: range(64)
torch.set_num_threads(64)
adapter = acclimate.Adapter(sys.argv[1], generic=sys.argv[2], precision="fp32")
print(torch.get_num_threads(), adapter.manager.encoder.decoders._max_workers, *divide_cores())
"""
    env = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    printed = subprocess.check_output([sys.executable, "-c", program, *tiny.values()], env=env)
    # Two decoders are spare, for small requests beside a large one.
    assert printed.split() == [b"2", b"4", b"2", b"1"]


@pytest.mark.parametrize("other", [(3, 11, 9), (3, 15, 1)])
def test_make_passes_over_another_python_or_says_what_to_do(tmp_path, other):
    def make(*arguments):
        line = [shutil.which("make"), "-f", ROOT / "Makefile", ".venv/bin/pip", *arguments]
        env = {"PATH": str(tmp_path)}
        return subprocess.run(line, cwd=tmp_path, env=env, capture_output=True, text=True)

    (wrong := tmp_path / "python3").write_text(
        f"#!{sys.executable}\nimport sys\nsys.version_info = {other}\nexec(sys.argv[2])"
    )
    wrong.chmod(0o755)
    assert "needs Python 3.14" in make().stderr
    assert not (tmp_path / ".venv").exists()
    (tmp_path / "python3.14").symlink_to(os.path.realpath(sys.executable))
    assert "python3.14 -m venv .venv" in make("-n").stdout

    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/bin/pip").touch()
    (tmp_path / ".venv/bin/python").symlink_to(wrong)
    assert "delete .venv" in make("check-python").stderr


@pytest.mark.parametrize(
    ("system", "machine", "faiss"),
    [("linux", "x86_64", "gpu"), ("linux", "aarch64", "cpu"), ("win32", "AMD64", "cpu")],
)
def test_the_gpu_extra_asks_only_for_wheels_that_exist(system, machine, faiss):
    platform = {"sys_platform": system, "platform_machine": machine}
    wanted = map(Requirement, PROJECT["optional-dependencies"]["gpu"])
    assert [each.name for each in wanted if each.marker.evaluate(platform)] == [f"faiss-{faiss}"]


def test_a_gpu_that_torch_has_no_kernels_for_is_explained(monkeypatch, caplog):
    v100 = {
        "is_available": True,
        "device_count": 1,
        "get_arch_list": ["sm_75", "sm_90a", "sm_120", "compute_120"],
        "get_device_capability": (7, 0),
        "get_device_name": "Tesla V100",
    }
    for name, value in v100.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    assert choose_device("auto").type == "cpu"
    assert "Tesla V100 is sm_70: install" in caplog.text
    with pytest.raises(acclimate.SettingError, match=r"CUDA 12\.6.*--device cpu"):
        choose_device("cuda")


OPERATIONS = {
    "cuda": [torch.backends.cudnn.conv, torch.backends.cuda.matmul],
    "cpu": [torch.backends.mkldnn.conv, torch.backends.mkldnn.matmul],
}


def read_precisions(device):
    return {each.fp32_precision for each in OPERATIONS[device]}


@pytest.fixture
def tf32():
    before = [(each, each.fp32_precision) for each in (*OPERATIONS["cuda"], *OPERATIONS["cpu"])]
    for operation, _ in before:
        operation.fp32_precision = "tf32"
    yield
    for operation, precision in before:
        operation.fp32_precision = precision


def test_the_callers_tf32_is_put_back_by_the_last_thread_to_leave(tf32):
    with full_fp32(torch.device("cuda")):
        with full_fp32(torch.device("cuda")):
            assert read_precisions("cuda") == {"ieee"}
        assert read_precisions("cuda") == {"ieee"}
    assert read_precisions("cuda") == {"tf32"}


@pytest.mark.parametrize("device", DEVICES)
def test_in_fp32_neither_an_engine_nor_a_learners_step_uses_tf32(tf32, tiny, device):
    seen = set()

    class Watch(nn.Module):
        def forward(self, logits):
            seen.update(("forward", each) for each in read_precisions(device))
            if logits.requires_grad:
                logits.register_hook(
                    lambda _: seen.update(("backward", each) for each in read_precisions(device))
                )
            return logits

    adapter = acclimate.Adapter(
        toy_module().append(Watch()),
        preprocessing=TOY_PREPROCESSING,
        generic=tiny["generic"],
        **{"precision": "fp32", "device": device, "learner": "tent", "step_images": 4},
    )
    seen.clear()
    adapter.predict(pictures(*range(12)))
    assert seen == {("forward", "ieee"), ("backward", "ieee")}
    assert read_precisions(device) == {"tf32"}


def list_gpl_packages(requirements):
    """Among these and all that they bring in, as they are installed here."""
    waiting, seen, found = list(map(Requirement, requirements)), set(), set()
    while waiting:
        wanted = waiting.pop()
        if (key := (canonicalize_name(wanted.name), *sorted(wanted.extras))) in seen:
            continue
        seen.add(key)
        facts = metadata.metadata(wanted.name)
        named = [each for each in facts.get_all("Classifier", []) if each.startswith("License")]
        named += [
            facts.get(field, "").partition("\n")[0] for field in ("License", "License-Expression")
        ]
        # A wheel's metadata does not cover what it bundles. These are the usual cases.
        named += [file.name for file in metadata.files(wanted.name) if ".so" in file.name]
        if re.search(r"(?<!L)GPL|GNU General|lib(x26[45]|postproc|readline)", " ".join(named)):
            found.add(key[0])
        waiting += [
            each
            for each in map(Requirement, metadata.requires(wanted.name) or [])
            if not each.marker
            or any(each.marker.evaluate({"extra": e}) for e in ("", *wanted.extras))
        ]
    return found


def test_make_serve_installs_nothing_under_the_gpl():
    extras = PROJECT["optional-dependencies"]
    wanted = [each for name in ("corruptions", "onnx", "transformers") for each in extras[name]]
    assert list_gpl_packages(PROJECT["dependencies"] + wanted) == set()
    assert list_gpl_packages(["pillow-heif"]) == {"pillow-heif"}
