"""OpenVINO, for CPUs. Each image is a pass of its own, so its result never depends on a batch."""

import contextlib
import logging
import sys
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import torch
from timm.layers import Attention
from torch import Tensor, nn
from torch.jit._trace import TracerWarning

from acclimate.engines import Engine, join_passes
from acclimate.engines.cache import find_cached
from acclimate.engines.samples import draw_calibration_crops
from acclimate.loading import Model

# OpenVINO and NNCF report their use through this module, and send nothing without it.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
import openvino  # noqa: E402

_CORES = torch.get_num_threads()
# One core a pass gives the most images a second. With many, a pass takes several, for latency.
_CORES_A_PASS = max(1, _CORES // 4)
_PASSES = _CORES // _CORES_A_PASS
_PRODUCTS_A_BLOCK = 4


class VinoEngine(Engine):
    runtime = "OpenVINO"

    def __init__(self, model: Model, device: torch.device, precision: str) -> None:
        super().__init__(model, device, precision)
        core = _open_core()
        has_bf16 = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        if precision == "bf16" and not has_bf16:
            raise RuntimeError("this processor has no bf16")
        name = f"{'int8' if precision == 'int8' else 'float'}-{openvino.__version__[:8]}"

        def write(folder: Path) -> None:
            graph = _quantise(_convert(model), model) if precision == "int8" else _convert(model)
            openvino.save_model(graph, folder / "graph.xml", compress_to_fp16=False)

        with find_cached(model, name, write) as folder:
            self._compiled = core.compile_model(
                folder / "graph.xml",
                "CPU",
                {
                    "INFERENCE_PRECISION_HINT": "bf16"
                    if has_bf16 and precision != "fp32"
                    else "f32",
                    "NUM_STREAMS": _PASSES,
                    "INFERENCE_NUM_THREADS": _PASSES * _CORES_A_PASS,
                    "ENABLE_CPU_PINNING": False,
                },
            )
        self._of_thread = threading.local()

    def start(self, crops: Tensor) -> Callable[[], list[Tensor]]:
        passes = [_workers().submit(self._infer, crop) for crop in crops.split(1)]
        return lambda: join_passes([each.result() for each in passes])

    def _infer(self, crop: Tensor) -> list[Tensor]:
        if not hasattr(self._of_thread, "request"):
            self._of_thread.request = self._compiled.create_infer_request()
        outputs = self._of_thread.request.infer(crop.numpy())
        return list(map(torch.from_numpy, outputs.to_tuple()))


@cache
def _open_core() -> Any:
    return openvino.Core()


@cache
def _workers() -> ThreadPoolExecutor:
    """Shared by all engines, so that together they take each core once."""
    return ThreadPoolExecutor(_PASSES, thread_name_prefix="engine")


def _convert(model: Model) -> Any:
    example = draw_calibration_crops(model.preprocessing, 1)
    whole = nn.Sequential(model.preprocessing.normaliser(), model.network).eval()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        if not model.is_timm:
            # A trace would freeze a branch on the pixels. timm's models branch only on shapes.
            warnings.simplefilter("error", TracerWarning)
        traced = torch.jit.trace(whole, example, check_trace=False)
        return openvino.convert_model(traced, example_input=example, input=[example.shape])


def _quantise(graph: Any, model: Model) -> Any:
    import nncf
    from nncf.quantization import advanced_parameters as advanced
    from nncf.quantization.range_estimator import RangeEstimatorParametersSet

    nncf.set_log_level(logging.ERROR)
    options: dict[str, Any] = {}
    tuning: dict[str, Any] = {}
    if any(isinstance(layer, Attention) for layer in model.network.modules()):
        products = [op for op in graph.get_ordered_ops() if op.get_type_name() == "MatMul"]
        exact = nncf.IgnoredScope(
            # In the first block, pale or blurred detail is smaller than one step of int8.
            names=[op.get_friendly_name() for op in products[:_PRODUCTS_A_BLOCK]],
            types=["Convolution", "ScaledDotProductAttention"],
            validate=False,
        )
        options = {"model_type": nncf.ModelType.TRANSFORMER, "ignored_scope": exact}
        tuning = {
            # NNCF's own 0.95 moves so much range into the weights that DINOv2 loses a tenth.
            "smooth_quant_alphas": advanced.AdvancedSmoothQuantParameters(matmul=0.42),
            # The last blocks' few huge activations matter, and must not be clipped.
            "activations_range_estimator_params": RangeEstimatorParametersSet.MINMAX,
        }
    crops = [crop.numpy() for crop in draw_calibration_crops(model.preprocessing).split(1)]
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(None):
        return nncf.quantize(
            graph,
            nncf.Dataset(crops),
            subset_size=len(crops),
            advanced_parameters=advanced.AdvancedQuantizationParameters(
                disable_bias_correction=True, **tuning
            ),
            **options,
        )
