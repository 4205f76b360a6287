"""`acclimate bundle`: gathers the packages, weights and files for a machine with no network."""

import csv
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from importlib import metadata, util
from pathlib import Path
from typing import Any

from acclimate import SettingError
from acclimate.options import Options, hide_password

_FILES = ("model", "checkpoint", "labels")
_EXTRAS = {"onnx": "onnxruntime", "transformers": "transformers", "video": "cv2"}
_BESIDE_ONNX = ("config.json", "preprocessor_config.json")
_SCRIPT = """#!/bin/sh
# Runs acclimate with no network, as in: ./acclimate serve
set -eu
here=$(cd "$(dirname "$0")" && pwd)
export HF_HUB_OFFLINE=1 HF_HUB_CACHE="$here/hub"
{variables}
{install}exec {command} "$@"
"""
_INSTALL = """if [ ! -e "$here/venv/installed" ]; then
    "${{PYTHON:-python{version}}}" -m venv "$here/venv"
    "$here/venv/bin/pip" install --quiet --no-index --no-deps "$here"/wheels/*.whl
    touch "$here/venv/installed"
fi
"""


def write_bundle(folder: Path, given: Mapping[str, Any], *, packages: bool) -> None:
    """`given` are the model's options that differ from their defaults."""
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise SettingError(f"{folder} is not empty: give a new folder.")
    if hide_password(model := given.get("model", "")) != model:
        raise SettingError("A bundle must hold no password: give that --model when you serve.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as beside:
        (draft := Path(beside, "bundle").absolute()).mkdir()
        # The hub's client reads these when it is imported. Links would not survive every copy.
        os.environ.update(HF_HUB_CACHE=str(draft / "hub"), HF_HUB_DISABLE_SYMLINKS="1")
        from acclimate.streams import StreamFactory

        # To load the models is to download them, and to check that they work.
        StreamFactory(replace(Options(**given), device="cpu", precision="fp32", reference=None))
        variables = [
            f"export ACCLIMATE_{name.upper()}={_place(name, value, draft)}"
            for name, value in given.items()
        ]
        if packages:
            _gather_wheels(draft / "wheels")
        script = _SCRIPT.format(
            variables="\n".join(variables),
            install=_INSTALL.format(version="{}.{}".format(*sys.version_info)) * packages,
            command='"$here/venv/bin/python" -m acclimate_service' if packages else "acclimate",
        )
        (draft / "acclimate").write_text(script)
        (draft / "acclimate").chmod(0o755)
        draft.replace(folder)


def _place(name: str, value: Any, bundle: Path) -> str:
    """An option's value as a word of the script. A file that it names is copied."""
    if name == "generic":
        return "' '".join(_copy(each, f"generic-{at}", bundle) for at, each in enumerate(value))
    if name == "reference":
        return _copy_reference(value, bundle)
    if name in _FILES:
        return _copy(value, name, bundle)
    if name == "bands":
        value = ",".join(map(str, value))
    return shlex.quote(json.dumps(value) if isinstance(value, dict | bool) else str(value))


def _copy(given: str, role: str, bundle: Path) -> str:
    if not (path := Path(given).expanduser().absolute()).exists():
        return shlex.quote(given)
    (folder := bundle / "files" / role).mkdir(parents=True)
    if path.is_dir():
        shutil.copytree(path, folder / path.name, ignore=shutil.ignore_patterns(".git"))
    else:
        is_onnx = path.suffix.lower() == ".onnx"
        for each in path.parent.iterdir() if is_onnx else [path]:
            if each.is_file() and (each.name.startswith(path.name) or each.name in _BESIDE_ONNX):
                shutil.copy(each, folder)
    return '"$here"' + shlex.quote(f"/files/{role}/{path.name}")


def _copy_reference(given: str, bundle: Path) -> str:
    from acclimate.streams import find_reference

    files = find_reference(given)
    (folder := bundle / "files/reference").mkdir(parents=True)
    with (folder / "list.csv").open("w", newline="", encoding="utf-8") as file:
        (writer := csv.writer(file)).writerow(["path", "label"])
        for at, (path, label) in enumerate(zip(files.paths, files.class_names, strict=True)):
            (folder / (name := f"{at}{path.suffix}")).write_bytes(path.read_bytes())
            writer.writerow([name, label])
    return '"$here"/files/reference/list.csv'


def _gather_wheels(folder: Path) -> None:
    """Of the versions that are installed here."""
    origin = json.loads(metadata.distribution("acclimate").read_text("direct_url.json") or "{}")
    if "dir_info" not in origin:
        raise SettingError("Packages are gathered from acclimate's clone: install it from there.")
    extras = ",".join(extra for extra, module in _EXTRAS.items() if util.find_spec(module))
    pins = {f"{each.name}=={each.version}\n" for each in metadata.distributions()}
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as constraints:
        constraints.writelines(pins)
        constraints.flush()
        line = [sys.executable, "-m", "pip", "wheel", "--quiet", "--wheel-dir", str(folder)]
        line += ["--constraint", constraints.name, f"{Path.from_uri(origin['url'])}[{extras}]"]
        if subprocess.run(line).returncode:
            raise SettingError("pip could not gather the packages: see its message above.")
