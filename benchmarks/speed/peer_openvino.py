"""The peer's two models in int8, by NNCF's usual recipe on real images."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

# Without it, neither library reports its use.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
import nncf  # noqa: E402
import openvino  # noqa: E402


class Int8Models:
    def __init__(self, networks: Mapping[str, nn.Module], samples: Tensor, folder: Path) -> None:
        self._queues = []
        for role, network in networks.items():
            if not (path := folder / f"{role}.xml").exists():
                graph = _quantise(network.eval(), samples, is_transformer=role == "generic")
                openvino.save_model(graph, path)
            compiled = openvino.compile_model(path, "CPU", _choose_threads())
            self._queues.append(queue := openvino.AsyncInferQueue(compiled))
            queue.set_callback(_keep_outputs)
        # OpenVINO's threads would wait for the cores that torch's spin on.
        torch.set_num_threads(1)

    def __call__(self, images: Tensor) -> list[Tensor]:
        results: list[list[list[Tensor]]] = [[[] for _ in images] for _ in self._queues]
        for queue, own in zip(self._queues, results, strict=True):
            for image, outputs in zip(images.split(1), own, strict=True):
                queue.start_async(image.numpy(), outputs)
        for queue in self._queues:
            queue.wait_all()
        return [torch.cat(each) for own in results for each in zip(*own, strict=True)]


def _choose_threads() -> dict[str, Any]:
    """One core a pass gives the most images per second."""
    cores = torch.get_num_threads()
    return {"NUM_STREAMS": cores, "INFERENCE_NUM_THREADS": cores, "ENABLE_CPU_PINNING": False}


def _keep_outputs(request: Any, outputs: list[Tensor]) -> None:
    outputs += [torch.tensor(each.data) for each in request.output_tensors]


@torch.no_grad()
def _quantise(network: nn.Module, samples: Tensor, *, is_transformer: bool) -> Any:
    example = samples[:1]
    graph = openvino.convert_model(torch.export.export(network, (example,)), input=[example.shape])
    return nncf.quantize(
        graph,
        nncf.Dataset([each.numpy() for each in samples.split(1)]),
        subset_size=len(samples),
        model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
        # On a transformer it takes minutes, and changes no speed.
        advanced_parameters=nncf.AdvancedQuantizationParameters(
            disable_bias_correction=is_transformer
        ),
    )
