"""Exact nearest neighbours by inner product, through torch or through faiss."""

import threading
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor

from acclimate.errors import SettingError

# faiss aborts the process if two threads use its GPU resources at once.
_gpu_lock = threading.Lock()


class Search(Protocol):
    def __call__(self, queries: Tensor, rows: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Finite [queries, width] and [rows, width] to similarities and row numbers.

        Both are [queries, min(k, rows)], nearest first: no neighbour is ever missing.
        """


def search_torch(queries: Tensor, rows: Tensor, k: int) -> tuple[Tensor, Tensor]:
    similarities, found = (queries.float() @ rows.float().T).topk(min(k, len(rows)))
    return similarities, found


def search_faiss(queries: Tensor, rows: Tensor, k: int) -> tuple[Tensor, Tensor]:
    import faiss
    import faiss.contrib.torch_utils  # Lets faiss read tensors in place.

    arguments = (queries.float().contiguous(), rows.float().contiguous(), min(k, len(rows)))
    if rows.is_cuda:
        with _gpu_lock, torch.cuda.device(rows.device):
            similarities, found = faiss.knn_gpu(
                _gpu_resources(), *arguments, metric=faiss.METRIC_INNER_PRODUCT
            )
    else:
        # Its own count is that of the host's cores.
        faiss.omp_set_num_threads(torch.get_num_threads())
        similarities, found = faiss.knn(*arguments, metric=faiss.METRIC_INNER_PRODUCT)
    return similarities, found


def choose_search(name: str, device: torch.device) -> Search:
    if name == "torch":
        return search_torch
    package = "faiss-gpu" if device.type == "cuda" else "faiss-cpu"
    missing = SettingError(
        f"Searching with faiss needs {package}: run `pip install {package}`, or use --search torch."
    )
    try:
        import faiss
    except ImportError:
        raise missing from None
    if device.type == "cuda" and not hasattr(faiss, "StandardGpuResources"):
        raise missing
    return search_faiss


@cache
def _gpu_resources() -> Any:
    import faiss

    return faiss.StandardGpuResources()
