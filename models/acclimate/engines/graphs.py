"""CUDA graphs: one launch a pass, recorded for a few batch sizes."""

from bisect import bisect_left
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from acclimate.classifiers.loading import Model
from acclimate.engines.eager import EagerEngine

BUCKETS = (1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256)

type Replay = Callable[[], list[Tensor]]


class GraphEngine(EagerEngine):
    runtime = "CUDA graphs"

    @torch.no_grad()
    def __init__(self, model: Model, device: torch.device, precision: str) -> None:
        super().__init__(model, device, precision)
        shape = (BUCKETS[-1], len(model.preprocessing.mean), *model.preprocessing.size)
        self._input = torch.zeros(shape, dtype=torch.uint8, device=device).contiguous(
            memory_format=torch.channels_last
        )
        # Graphs share their memory only if they are captured on one stream.
        self._pool: Any = None
        self._side: torch.cuda.Stream | None = None
        # The largest first, so that the others fit into the memory that it took.
        self._replays = {size: self.record(self._input[:size]) for size in reversed(BUCKETS)}

    def run_pass(self, crops: Tensor) -> list[Tensor]:
        self._input[: len(crops)] = crops
        outputs = self._replays[BUCKETS[bisect_left(BUCKETS, len(crops))]]()
        # Copied, because the next replay of any graph may write over them.
        return [output[: len(crops)].clone() for output in outputs]

    def record(self, crops: Tensor) -> Replay:
        with torch.cuda.device(self.device):
            # Lazy set-up, such as cuDNN's and the compiler's, must happen outside the capture.
            side = self._side = self._side or torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                for _ in range(2):
                    self.forward(crops)
            torch.cuda.current_stream().wait_stream(side)
            graph = torch.cuda.CUDAGraph()
            # Other threads may use the device. And a failed capture does not restore the stream.
            capture = torch.cuda.graph(graph, self._pool, side, capture_error_mode="thread_local")
            with torch.cuda.stream(side), capture:
                outputs = self.forward(crops)
        # With `self` in the closure, a dropped engine's graphs would wait for the collector, and
        # freeing one in the middle of another capture spoils that.
        self._pool, device = graph.pool(), self.device

        def replay() -> list[Tensor]:
            with torch.cuda.device(device):
                graph.replay()
            return outputs

        return replay


class CompiledGraphEngine(GraphEngine):
    """Fuses kernels with `torch.compile`, which keeps its own cache on disk."""

    runtime = "torch.compile, CUDA graphs"

    def record(self, crops: Tensor) -> Replay:
        if not self._pool:
            # In place, and for any batch size: compiling each bucket would take minutes.
            self.network.compile(dynamic=True)
        return super().record(crops)
