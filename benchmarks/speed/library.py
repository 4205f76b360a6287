"""Times what needs no server: the engines, the library, search, a pSTarC step and `adapt`."""

import copy
import io
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import timm
import torch
from PIL import Image
from timm.models import save_for_hf
from torch.nn.functional import normalize
from torchvision import transforms

from acclimate import Adapter, SettingError, options
from acclimate.bank.search import choose_search
from acclimate.learners import Batch, pstarc
from benchmarks.harness import command


def time_call(work: Callable[[], object], repeats: int = 1) -> float:
    """Seconds a call, after one that warms up."""
    seconds = []
    for _ in range(repeats + 1):
        started = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return sum(seconds[1:]) / repeats


def time_library(adapter: Adapter, files: Sequence[bytes]) -> Iterator[list[str]]:
    """Images per second, on distinct files."""
    encoder, unseen = adapter.manager.encoder, iter(files)
    size, repeats = (256, 1) if encoder.device.type == "cuda" else (32, 6)
    prepared = [encoder.prepare(file) for file in files[:size]]
    yield ["bare engines", f"{size / time_call(partial(encoder.encode, prepared), repeats):.1f}"]
    for age in ("new", "steady"):
        for count, times in ((size, repeats), (1, 32)):

            def predict(count: int = count) -> None:
                adapter.predict(list(islice(unseen, count)))

            yield [f"a {age} stream, {count} per call", f"{count / time_call(predict, times):.1f}"]
        for _ in range(16 * (age == "new")):
            adapter.predict(list(islice(unseen, 32)))


def save_speck(folder: Path) -> str:
    """An extractor that costs next to nothing."""
    shape: dict[str, Any] = {"img_size": 16, "patch_size": 16, "depth": 1}
    model = timm.create_model("test_vit", **shape)
    config = {"input_size": (3, 16, 16), "interpolation": "nearest"}
    save_for_hf(model, str(folder), None, shape, True, data_config=config)
    return str(folder)


def time_searches(device: torch.device) -> Iterator[list[str]]:
    """Milliseconds for the 100 nearest of 64 queries."""
    for rows in (4_000, 64_000, 1_000_000):
        bank, cells = normalize(torch.randn(rows, 384, device=device)), []
        for name in options.SEARCHES:
            try:
                search = partial(choose_search(name, device), bank[:64], bank, 100)
                cells.append(f"{1000 * time_call(search, 2):.1f}")
            except SettingError:
                cells.append("not installed")
        yield [f"{rows:,}", *cells]


@torch.no_grad()
def time_steps(adapter: Adapter, files: Sequence[bytes], images: int) -> tuple[float, float]:
    """Seconds for a pSTarC step and its answer: ours, and the paper's in plain fp32."""
    source, device = adapter.manager.encoder.source, adapter.manager.encoder.device
    pictures = [Image.open(io.BytesIO(file)).convert("RGB") for file in files[:images]]
    crops = torch.stack(list(map(source.preprocessing.crop, pictures)))
    learner = adapter.manager.factory.create_learner("pstarc")
    batch = Batch(crops.to(device), torch.Generator(), learner.learning_rate)
    ours = time_call(partial(learner.step, batch), 2)

    network = copy.deepcopy(source.network).to(device)
    optimiser = torch.optim.SGD(network.parameters(), 5e-4, momentum=0.9, nesterov=True)
    strong_view = transforms.Compose(
        [
            transforms.RandomResizedCrop(source.preprocessing.size, scale=(0.2, 1)),
            transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8),
            transforms.RandomGrayscale(0.2),
            transforms.RandomApply([transforms.GaussianBlur(9)], 0.5),
            transforms.RandomHorizontalFlip(),
            transforms.PILToTensor(),
        ]
    )
    to_input = source.preprocessing.normaliser()
    assert isinstance(learner, pstarc.Pstarc)

    def step_plainly() -> None:
        plain = to_input(crops).to(device)
        strong = to_input(torch.stack(list(map(strong_view, pictures)))).to(device)
        with torch.enable_grad():
            logits, features = network.train()(plain)
            learner.measure_loss(logits, network(strong)[0], features.detach()).backward()
        optimiser.step()
        optimiser.zero_grad()
        network.eval()(plain)

    return ours, time_call(step_plainly)


def time_adapt(models: Mapping[str, str], files: Sequence[bytes]) -> float:
    """Seconds for the whole command, for one epoch."""
    with tempfile.TemporaryDirectory() as folder:
        for number, file in enumerate(files):
            Path(folder, f"{number}.jpg").write_bytes(file)
        flags = ["--model", models["model"], "--generic", models["generic"], "--epochs", 1]
        started = time.perf_counter()
        line = command("adapt", folder, "--out", Path(folder, "adapted"), *flags)
        subprocess.run(line, check=True, capture_output=True)
        return time.perf_counter() - started
