"""The threads on which CPU engines run their passes, one image each."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch

_CORES = torch.get_num_threads()
# One core a pass gives the most images a second. With many, a pass takes several, for latency.
CORES_A_PASS = max(1, _CORES // 4)
PASSES = _CORES // CORES_A_PASS


@cache
def share_workers() -> ThreadPoolExecutor:
    """One pool for all engines, so that together they take each core once."""
    return ThreadPoolExecutor(PASSES, thread_name_prefix="engine")
