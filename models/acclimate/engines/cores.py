"""The threads on which CPU engines run their passes, one image each."""

import threading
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
    passes, each = divide_cores()
    return start_light_workers(passes, "engine", each)


def start_light_workers(count: int, name: str, each: int = 1) -> ThreadPoolExecutor:
    """In `each` worker, torch has that many threads. More would only spin on the others' cores."""
    pool = ThreadPoolExecutor(count, name)
    cores, everyone = torch.get_num_threads(), threading.Barrier(count)

    def confine(_: int) -> None:
        # A thread's first use of torch would set the number back.
        torch.get_num_threads()
        torch.set_num_threads(each)
        everyone.wait()

    list(pool.map(confine, range(count)))
    # Each call also sets the default of threads that are yet to start.
    torch.set_num_threads(cores)
    return pool
