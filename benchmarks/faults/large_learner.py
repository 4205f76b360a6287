"""Writes and reads a learner of ViT-B's size, while another holder renews its leases."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from acclimate import Adapter
from acclimate.types import StreamKey
from acclimate_service.storage.opening import open_store
from benchmarks.harness import keep_streams


def measure(model: str, generic: str, address: str) -> dict[str, object]:
    adapter, key = Adapter(model, generic=generic, precision="fp32"), StreamKey("", "default")
    waits, is_done = [], threading.Event()

    def renew() -> None:
        with contextlib.closing(open_store(address)) as store:
            while not is_done.wait(0.02):
                started = time.perf_counter()
                store.renew("another")
                waits.append(time.perf_counter() - started)

    with keep_streams(adapter, address) as pool, ThreadPoolExecutor() as threads:
        adapter.configure(learner="pstarc")
        with pool.use(key) as stream:
            assert stream.learning
            stream.learning.steps = 1
            weights = {n: each.normal_() for n, each in stream.learning.learner.tensors().items()}
        renewing, started = threads.submit(renew), time.perf_counter()
        pool.hand_over(key)
        written = time.perf_counter()
        with pool.read(key) as restored:
            is_done.set()
            assert restored.learning
            assert restored is not stream
            torch.testing.assert_close(restored.learning.learner.tensors(), weights)
            read = time.perf_counter()
        renewing.result()
    return {
        "MB": sum(each.nbytes for each in weights.values()) // 10**6,
        "seconds to write": round(written - started, 1),
        "seconds to read and compare": round(read - written, 1),
        "slowest renewal, s": round(max(waits), 2),
    }
