"""Picks a model's engine: the fastest that runs it and, on `auto`, that agrees with fp32."""

import logging
import pkgutil
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from acclimate.classifiers.loading import Model, SourceModel
from acclimate.engines import Engine
from acclimate.engines.black_box import BlackBoxEngine
from acclimate.engines.cache import find_cached
from acclimate.engines.devices import has_bf16
from acclimate.engines.eager import EagerEngine
from acclimate.engines.watched import WatchedEngine
from acclimate.errors import SettingError, first_line
from acclimate.imaging.synthetic import draw_check_crops

logger = logging.getLogger(__name__)

# Fastest first. Plain fp32 PyTorch comes after all of them, and is what `fp32` means.
ENGINES = {
    "cpu": [
        ("int8", "acclimate.engines.vino:VinoEngine"),
        ("bf16", "acclimate.engines.vino:VinoEngine"),
        ("bf16", "acclimate.engines.eager:EagerEngine"),
        ("fp32", "acclimate.engines.vino:VinoEngine"),
    ],
    "cuda": [
        ("bf16", "acclimate.engines.graphs:CompiledGraphEngine"),
        ("bf16", "acclimate.engines.graphs:GraphEngine"),
        ("bf16", "acclimate.engines.eager:EagerEngine"),
        ("fp32", "acclimate.engines.graphs:GraphEngine"),
    ],
}
# An extractor's small errors average out over a cluster; the source's are the user's answers.
_LEAST_AGREEMENT = {"source": 0.995, "extractor": 0.98}


def choose_engine(
    model: Model, device: torch.device, precision: str, *, watch: bool = False
) -> Engine:
    """With `watch`, real images have the last word on whether a source model runs in int8."""
    if model.black_box:
        return BlackBoxEngine(model, device)
    least = _LEAST_AGREEMENT["source" if isinstance(model, SourceModel) else "extractor"]
    crops = cache(lambda: draw_check_crops(model.preprocessing))

    def run(engine: Engine) -> Tensor:
        outputs = engine.run(crops())[0]
        return model.outputs.read_logits(outputs) if isinstance(model, SourceModel) else outputs

    reference = cache(lambda: run(EagerEngine(model, device, "fp32")))

    int8: list[Engine] = []

    def try_engine(offered: str, path: str) -> Engine | None:
        build: Callable[[], Engine] = cache(
            partial(pkgutil.resolve_name(path), model, device, offered)
        )
        if precision != "auto":
            return build()
        title = f"{offered}-{path.rpartition(':')[2]}"
        found = _recall(model, device, title, lambda: measure_agreement(run(build()), reference()))
        logger.info(
            "%s: %s agrees %.3f with fp32, and is %s (it needs %s).",
            model.name,
            title,
            found,
            "chosen" if found >= least else "passed over",
            least,
        )
        if watch and offered == "int8" and isinstance(model, SourceModel):
            int8.append(build())
        return build() if found >= least else None

    def add_watch(engine: Engine) -> Engine:
        if not (int8 and isinstance(model, SourceModel)):
            return engine
        return WatchedEngine(model, int8[0], None if engine is int8[0] else engine)

    failure = "no engine has it on this device"
    for offered, path in _list_candidates(model, device, precision):
        try:
            if engine := try_engine(offered, path):
                return add_watch(engine)
        except Exception as error:  # Exporters and compilers fail with nearly every type.
            failure = first_line(error)
            logger.warning("%s cannot run in %s on %s (%s).", model.name, offered, path, failure)
    if precision not in ("auto", "fp32"):
        raise SettingError(f"{model.name} cannot run in {precision} ({failure}): use auto.")
    return add_watch(EagerEngine(model, device, "fp32"))


def measure_agreement(outputs: Tensor, reference: Tensor) -> float:
    """The mean cosine of what sets each image's output apart from the others'. 1 is the same."""
    centre = reference.mean(0)
    return float(cosine_similarity(outputs - centre, reference - centre).mean())


def _list_candidates(model: Model, device: torch.device, precision: str) -> list[tuple[str, str]]:
    if precision == "auto" and model.origin == "transformers":
        # Less would turn near ties, and its top class is promised to be that of transformers.
        return [each for each in ENGINES[device.type] if each[0] == "fp32"]
    if precision == "auto":
        return [each for each in ENGINES[device.type] if each[0] != "bf16" or has_bf16(device)]
    if precision == "fp32":
        return []
    return [each for each in ENGINES[device.type] if each[0] == precision]


def _recall(model: Model, device: torch.device, title: str, measure: Callable[[], float]) -> float:
    def write(folder: Path) -> None:
        (folder / "agreement").write_text(repr(measure()))

    with find_cached(model, device, f"check-{title}", write) as folder:
        return float((folder / "agreement").read_text())
