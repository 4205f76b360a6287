"""Builds the Dockerfile's cpu target with buildah, on a base made here, and serves from it."""

import contextlib
import os
import shlex
import shutil
import signal
import ssl
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from benchmarks.harness import find_free_port, wait_until
from tests import dockerfile
from tests.toy import clustered_files

# What a Python that was built on Debian 12 links.
_PACKAGES = "ca-certificates,libsqlite3-0,libffi8,libexpat1,libreadline8,libncursesw6,libzstd1"


@pytest.fixture
def buildah(tmp_path):
    """With a storage of its own, and no need of a container runtime."""
    storage = "--root", tmp_path / "storage", "--runroot", tmp_path / "run"
    line = ["env", "BUILDAH_ISOLATION=chroot", "buildah", *map(str, storage)]

    def call(*arguments):
        return subprocess.check_output([*line, *map(str, arguments)], text=True).strip()

    call.line = line
    yield call
    call("rm", "--all")
    call("rmi", "--all", "--force")


def make_base(buildah):
    """Debian with this Python in /usr/local, as in the default base."""
    root = Path(buildah("mount", container := buildah("from", "scratch")))
    debootstrap = ["debootstrap", "--variant=minbase", f"--include={_PACKAGES}", "bookworm", root]
    subprocess.run(debootstrap, check=True)
    shutil.copytree(sys.base_prefix, root / "usr/local", symlinks=True, dirs_exist_ok=True)
    (root / "usr/local/bin/pip").unlink(missing_ok=True)
    (root / "usr/local/bin/pip").write_text('#!/bin/sh\nexec python -m pip "$@"\n')
    (root / "usr/local/bin/pip").chmod(0o755)
    # So that pip trusts the same proxies as on the host.
    shutil.copy(ssl.get_default_verify_paths().cafile, root / "etc/host-certificates.crt")
    (root / "etc/pip.conf").write_text("[global]\ncert = /etc/host-certificates.crt\n")
    buildah("config", "--env", "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", container)
    buildah("commit", "--rm", container, "local-base")
    return "localhost/local-base"


@pytest.mark.container
def test_the_cpu_image_builds_and_adapts_as_a_plain_user(buildah, toy, tmp_path):
    flags = ["--target", "cpu", "--format", "docker", "--tag", "acclimate"]
    flags += ["--build-arg", f"BASE={make_base(buildah)}"]
    flags += shlex.split(os.environ.get("BUILD_ARGS", ""))
    subprocess.run([*buildah.line, "build", *flags, dockerfile.ROOT], check=True)
    container = buildah("from", "localhost/acclimate")
    assert buildah("run", container, "id", "-u") == "1000"

    for role, folder in toy.items():
        buildah("copy", "--chown", 1000, container, folder, f"/models/{role}")
    settings = {"port": (port := find_free_port()), "api_key": "k3y", "host": "127.0.0.1"}
    settings |= {role: f"/models/{role}" for role in toy}
    env = [f"--env=ACCLIMATE_{name.upper()}={value}" for name, value in settings.items()]
    run = [*buildah.line, "run", *env, container, "--"]
    check = [*run, *dockerfile.read_command("cpu", "HEALTHCHECK")]
    serve = [*run, *dockerfile.read_command("cpu", "CMD")]
    with subprocess.Popen(serve, start_new_session=True) as server:
        try:
            wait_until(
                lambda: server.poll() or not subprocess.run(check, capture_output=True).returncode,
                300,
            )
            reply = httpx.post(
                f"http://127.0.0.1:{port}/predict",
                files=clustered_files(range(96)),
                headers={"authorization": "Bearer k3y"},
                timeout=120,
            )
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGTERM)
    predictions = reply.raise_for_status().json()["predictions"]
    assert any(each["label"] != each["source"]["label"] for each in predictions)
    assert buildah("run", container, "find", "/data", "-name", "streams.sqlite", "-user", 1000)
