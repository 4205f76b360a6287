"""What a full stream costs in Redis, and what it costs to move one in and out of memory."""

import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.functional import normalize

from acclimate import Adapter
from acclimate.engines.encoder import Encoded
from acclimate.types import StreamKey
from benchmarks.harness import RedisServer, keep_streams

_STREAMS = 8


def _make_up(adapter: Adapter, count: int, name: str) -> Encoded:
    """Twenty clusters, in the widths of the real models."""
    source, classes = adapter.manager.encoder.source, torch.randint(20, (count,))
    logits = torch.randn(count, len(adapter.manager.encoder.source.labels)).scatter_(
        1, classes[:, None], 8.0
    )
    centres = torch.randn(20, 384, generator=torch.Generator().manual_seed(0))
    generic = normalize(centres[classes] + torch.randn(count, 384))
    ids = [f"{name}{at}".rjust(32, "0") for at in range(count)]
    return Encoded(ids, logits, normalize(torch.randn(count, source.width)), generic)


def measure(redis: RedisServer, bank_capacity: int) -> Iterator[str]:
    adapter = Adapter(bank_capacity=bank_capacity)
    client: Any = redis.connect()
    client.flushall()

    def post(count: int, stream: str, name: str) -> None:
        adapter.manager.answer(
            StreamKey("", stream), _make_up(adapter, count, name), top_k=1, explain=False
        )

    with keep_streams(adapter, redis.address) as pool:
        empty, names = client.info()["used_memory"], list(map(str, range(_STREAMS)))
        for stream in names:
            post(bank_capacity, stream, "a")
        held = adapter.manager.pool.bytes_held
        pool.evict_down_to(0)
        stored, sent = client.info()["used_memory"] - empty, client.info()["total_net_input_bytes"]
        visits = []
        for stream in names:
            started = time.perf_counter()
            post(1, stream, "b")
            pool.hand_over(StreamKey("", stream))
            visits.append(time.perf_counter() - started)
        sent = client.info()["total_net_input_bytes"] - sent
    yield from (f"{size / _STREAMS / 1e6:.1f}" for size in (held, stored))
    yield f"{1000 * statistics.median(visits):.0f}"
    yield f"{sent / _STREAMS / 1e3:.0f}"
