"""The threads on which CPU engines run their passes, one image each."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch


@cache
def divide_cores() -> tuple[int, int]:
    """How many passes run at once, and the cores that each takes."""
    cores = torch.get_num_threads()
    # One core a pass gives the most images a second. With many, a pass takes several, for latency.
    each = max(1, cores // 4)
    return cores // each, each


@cache
def share_workers() -> ThreadPoolExecutor:
    """One pool for all engines, so that together they take each core once."""
    return ThreadPoolExecutor(divide_cores()[0], thread_name_prefix="engine")
