"""OpenVINO, for CPUs. Each image is a pass of its own, so its result never depends on a batch."""

import contextlib
import logging
import math
import queue
import sys
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from acclimate.classifiers.loading import Model, SourceModel
from acclimate.engines import Engine, join_passes
from acclimate.engines.cache import find_cached
from acclimate.engines.cores import divide_cores, share_workers
from acclimate.engines.int8_convolutions import quantise_convolutions
from acclimate.imaging.synthetic import draw_calibration_crops

# OpenVINO and NNCF report their use through this module, and send nothing without it.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
import openvino  # noqa: E402

_ATTENTION = "ScaledDotProductAttention"
_WEIGHTED = ("Convolution", "GroupConvolution", "MatMul")
_running: set[Any] = set()


class VinoEngine(Engine):
    runtime, is_concurrent = "OpenVINO", True

    def __init__(self, model: Model, device: torch.device, precision: str) -> None:
        super().__init__(model, device, precision)
        core = _open_core()
        has_bf16 = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        if precision == "bf16" and not has_bf16:
            raise RuntimeError("this processor has no bf16")
        name, (passes, cores_each) = "int8" if precision == "int8" else "float", divide_cores()

        def write(folder: Path) -> None:
            graph = _convert_to_int8(model) if precision == "int8" else _convert(model)
            openvino.save_model(graph, folder / "graph.xml", compress_to_fp16=False)

        with find_cached(model, device, name, write) as folder:
            hint = "bf16" if has_bf16 and precision != "fp32" else "f32"
            compile_for = cache(partial(_Compiled, folder / "graph.xml", hint, passes * cores_each))
            self._beside_others, self._alone = compile_for(passes), compile_for(1)
        # OpenVINO sets up numpy on its first pass, and two threads that do so can deadlock.
        self._alone.infer(_draw_example(model))

    def start(self, crops: Tensor) -> Callable[[], list[Tensor]]:
        if len(crops) == 1:
            # It does not queue behind a batch, and takes all the cores if they are free.
            return lambda: join_passes(
                [(self._beside_others if _running else self._alone).infer(crops)]
            )
        passes = [share_workers().submit(self._beside_others.infer, c) for c in crops.split(1)]
        return lambda: join_passes([each.result() for each in passes])


class _Compiled:
    """A graph that shares its cores among this many `passes` at once."""

    def __init__(self, graph: Path, precision: str, cores: int, passes: int) -> None:
        settings = {"INFERENCE_PRECISION_HINT": precision, "ENABLE_CPU_PINNING": False}
        settings |= {"NUM_STREAMS": passes, "INFERENCE_NUM_THREADS": cores}
        self._model = _open_core().compile_model(graph, "CPU", settings)
        self._idle_requests = queue.SimpleQueue[Any]()

    def infer(self, crop: Tensor) -> list[Tensor]:
        try:
            request = self._idle_requests.get_nowait()
        except queue.Empty:
            request = self._model.create_infer_request()
        _running.add(request)
        try:
            return list(map(torch.from_numpy, request.infer(crop.numpy()).to_tuple()))
        finally:
            _running.discard(request)
            self._idle_requests.put(request)


@cache
def _open_core() -> Any:
    core = openvino.Core()
    # Or damage to the cache would reach the weights of a running server.
    core.set_property({"ENABLE_MMAP": False})
    return core


def _draw_example(model: Model) -> Tensor:
    return draw_calibration_crops(model.preprocessing, 1)


def _convert(model: Model) -> Any:
    example = _draw_example(model)
    whole = nn.Sequential(model.preprocessing.normaliser(), model.network).eval()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        # This fails for a model that branches on its pixels, which then stays in PyTorch.
        program = torch.export.export(whole, (example,))
        return openvino.convert_model(program, input=[example.shape])


def _convert_to_int8(model: Model) -> Any:
    if network := quantise_convolutions(model):
        return _convert(replace(model, network=network))
    return _quantise_with_nncf(_convert(model), model)


def _list_exact_steps(graph: Any, share: float) -> list[str]:
    """The steps that int8 would spoil. In the first `share` of a network, pale or blurred detail is
    smaller than one level of int8. At the end, nothing averages an error out: that is the last
    layer, and any before it that work on a single vector.
    """
    steps = [op for op in graph.get_ordered_ops() if op.get_type_name() != "Constant"]
    layers = [at for at, op in enumerate(steps) if op.get_type_name() in _WEIGHTED]
    if len(layers) < 4:
        raise ValueError("it has too few layers to gain from int8")
    last = max((at for at in layers[:-1] if not _gives_one_vector(steps[at])), default=0)
    exact = steps[: layers[math.ceil(len(layers) * share)]] + steps[last + 2 :]
    return [op.get_friendly_name() for op in exact]


def _gives_one_vector(op: Any) -> bool:
    return sum(side != 1 for side in op.get_output_partial_shape(0).get_max_shape()) == 1


def _quantise_with_nncf(graph: Any, model: Model) -> Any:
    # Importing NNCF would warn of a CUDA toolkit that nothing here needs.
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
    import nncf
    from nncf.quantization import advanced_parameters, range_estimator

    logging.getLogger("nncf").setLevel(logging.ERROR)
    has_attention = any(op.get_type_name() == _ATTENTION for op in graph.get_ops())
    share = 0.5 if isinstance(model, SourceModel) else 0.1
    tuning = advanced_parameters.AdvancedQuantizationParameters(
        disable_bias_correction=has_attention,
        # NNCF's own 0.95 moves so much range into the weights that DINOv2 loses a tenth.
        smooth_quant_alphas=advanced_parameters.AdvancedSmoothQuantParameters(matmul=0.42),
        # The last layers' few huge activations matter, and must not be clipped.
        activations_range_estimator_params=range_estimator.RangeEstimatorParametersSet.MINMAX,
    )
    crops = [crop.numpy() for crop in draw_calibration_crops(model.preprocessing).split(1)]
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(None):
        return nncf.quantize(
            graph,
            nncf.Dataset(crops),
            subset_size=len(crops),
            preset=nncf.QuantizationPreset.MIXED,
            model_type=nncf.ModelType.TRANSFORMER if has_attention else None,
            ignored_scope=nncf.IgnoredScope(
                names=_list_exact_steps(graph, share), types=[_ATTENTION], validate=False
            ),
            advanced_parameters=tuning,
        )
