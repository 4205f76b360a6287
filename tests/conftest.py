import os
from pathlib import Path

import pytest
import timm
import torch
from hypothesis import settings
from timm.models._hub import save_for_hf

import acclimate
from tests.helpers import CLASSES, picture, serving

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def assets():
    """Real images and source models, laid out as docs/benchmarks.md describes."""
    folder = Path(os.environ.get("ACCLIMATE_ASSETS", Path(__file__).parents[2] / "shared"))
    if not (folder / "data").is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no real images in {folder}/data")
    return folder


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Adapter options for two small timm folders with random weights: nothing is downloaded."""
    root = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    source = timm.create_model("test_resnet", num_classes=len(CLASSES))
    generic = timm.create_model("test_vit")
    save_for_hf(source, root / "source", {"label_names": CLASSES}, safe_serialization=True)
    save_for_hf(generic, root / "generic", safe_serialization=True)
    return {"model": str(root / "source"), "generic": str(root / "generic")}


@pytest.fixture(scope="session")
def tiny_flags(tiny):
    return ["--model", tiny["model"], "--generic", tiny["generic"]]


@pytest.fixture
def adapter(tiny):
    return acclimate.Adapter(**tiny, precision="fp32")


@pytest.fixture(scope="session")
def server(tiny_flags):
    with serving(*tiny_flags, "--precision", "fp32") as client:
        yield client


@pytest.fixture
def labelled_folder(tmp_path):
    """Twelve images, in folders named in another letter case and by index."""
    for index, name in enumerate(["CAT", "dog", "2"]):
        (tmp_path / "day" / name).mkdir(parents=True)
        for number in range(4):
            picture(10 * index + number).save(tmp_path / "day" / name / f"{number}.PNG")
    return tmp_path / "day"
