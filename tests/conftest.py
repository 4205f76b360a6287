import hashlib
import os
import shutil
import tarfile
import threading
from contextlib import contextmanager
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from torchvision.datasets import Imagenette

import acclimate
from acclimate_service.storage import writer
from benchmarks.harness import RedisServer, keep_streams, save_random_model, serving
from tests.backends import Folder
from tests.dockerfile import ROOT
from tests.helpers import CLASSES, picture, skip_outside_ci
from tests.toy import save_toy_model

_LIBRARIES = ("torch", "timm", "pillow", "openvino", "nncf")
_CACHED_FROM = (
    *(f"models/acclimate/{folder}/*.py" for folder in ("imaging", "classifiers", "engines")),
    *(f"benchmarks/{name}.py" for name in ("features", "camera_faults", "specialist_sources")),
    "service/acclimate_service/cli/replay/corruptions.py",
)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The longest first, or one worker would still be busy with them at the end."""
    items.sort(key=lambda item: item.path.name != "test_end_to_end.py")


@pytest.fixture(scope="session")
def lasting_cache():
    """For features and converted engines. It lasts until the code that makes them changes."""
    digest = hashlib.sha256(
        repr([*map(version, _LIBRARIES), torch.cpu.get_capabilities()]).encode()
    )
    for path in sorted(path for pattern in _CACHED_FROM for path in ROOT.glob(pattern)):
        digest.update(path.read_bytes())
    (folder := ROOT / ".cache/tests" / digest.hexdigest()[:16]).mkdir(parents=True, exist_ok=True)
    for outdated in set(folder.parent.iterdir()) - {folder}:
        shutil.rmtree(outdated, ignore_errors=True)
    return folder


@pytest.fixture(scope="session", autouse=True)
def private_folders(lasting_cache):
    """No test reads or leaves engines or streams in the user's own folders."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACCLIMATE_CACHE", str(lasting_cache / "engines"))
        patch.setenv("ACCLIMATE_STATE", "none")
        yield


@pytest.fixture(params=["sqlite", "redis"])
def backend(request, tmp_path):
    """A real store: `address` is for --state, and `broken()` makes it fail for a while."""
    with {"sqlite": Folder, "redis": RedisServer}[request.param](tmp_path) as running:
        yield running


@pytest.fixture
def durable(tiny, backend, monkeypatch):
    """Starts an adapter on the store. The background work of its `pool` is done often."""
    monkeypatch.setattr(writer, "_TICK_SECONDS", 0.05)

    @contextmanager
    def start(server=None, **settings):
        adapter = acclimate.Adapter(**tiny | settings, precision="fp32")
        with keep_streams(adapter, backend.address, **server or {}) as adapter.pool:
            yield adapter

    return start


@pytest.fixture(scope="session")
def assets():
    """Real images and source models, laid out as docs/benchmarks.md describes."""
    folder = Path(os.environ.get("ACCLIMATE_ASSETS", Path(__file__).parents[2] / "shared"))
    if not (folder / "data").is_dir():
        skip_outside_ci(f"no real images in {folder}/data")
    return folder


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Adapter options for two small timm folders with random weights: nothing is downloaded."""
    root = tmp_path_factory.mktemp("models")
    return {
        "model": save_random_model("test_resnet", root / "source", CLASSES),
        "generic": save_random_model("test_vit", root / "generic", CLASSES),
    }


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """As `tiny`, but these change answers on the pictures of `tests.toy.clustered`."""
    root = tmp_path_factory.mktemp("toy")
    return {
        "model": save_toy_model(root / "source", 0),
        "generic": save_toy_model(root / "generic", 1),
    }


@pytest.fixture(scope="session")
def tiny_flags(tiny):
    return ["--model", tiny["model"], "--generic", tiny["generic"], "--precision", "fp32"]


@pytest.fixture
def adapter(tiny):
    return acclimate.Adapter(**tiny, precision="fp32")


@pytest.fixture(scope="session")
def server(tiny_flags):
    with serving(*tiny_flags) as client:
        yield client


@pytest.fixture
def labelled_folder(tmp_path):
    """Twelve images, in folders named in another letter case and by index."""
    for index, name in enumerate(["CAT", "dog", "2"]):
        (tmp_path / "day" / name).mkdir(parents=True)
        for number in range(4):
            picture(10 * index + number).save(tmp_path / "day" / name / f"{number}.PNG")
    return tmp_path / "day"


@pytest.fixture
def imagenette(tmp_path, monkeypatch):
    """A small archive in Imagenette's layout, in the place of the real one."""
    for number, wordnet_id in enumerate(Imagenette._WNID_TO_CLASS):
        (folder := tmp_path / "imagenette2-320/val" / wordnet_id).mkdir(parents=True)
        for seed in range(4):
            picture(4 * number + seed).save(folder / f"{seed}.JPEG")
    with tarfile.open(archive := tmp_path / "imagenette2-320.tgz", "w:gz") as packing:
        packing.add(tmp_path / "imagenette2-320", "imagenette2-320")
    checksum = hashlib.md5(archive.read_bytes()).hexdigest()
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as host:
        threading.Thread(target=host.serve_forever).start()
        url = f"http://127.0.0.1:{host.server_port}/{archive.name}"
        monkeypatch.setitem(Imagenette._ARCHIVES, "320px", (url, checksum))
        yield archive
        host.shutdown()
