"""Kills a replica of a Ray cluster under load, and compares the answers with a run without."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from acclimate import AcclimateError, Client
from benchmarks.faults.cluster import KEY, Cluster
from benchmarks.harness import wait_until

BATCH_SIZE = 16


@dataclass
class Run:
    answers: dict[tuple[str, int], int] = field(default_factory=dict)
    """By stream and position."""
    waits: list[float] = field(default_factory=list)
    failed: int = 0
    seconds_to_replace: float = 0.0

    def score(self, truth: Sequence[int]) -> float:
        right = sum(answer == truth[at] for (_, at), answer in self.answers.items())
        return 100 * right / len(self.answers)


def spread_streams(cluster: Cluster, prefix: str, each: int) -> list[str]:
    """Names that the cluster routes evenly: this many for each replica."""
    found: dict[str, list[str]] = {replica: [] for replica in cluster.count_streams()}
    for number in range(1000):
        before, name = cluster.count_streams(), f"{prefix}-{number}"
        cluster.put(f"/streams/{name}", json={}).raise_for_status()
        (holder,) = [at for at, count in cluster.count_streams().items() if count > before[at]]
        found[holder].append(name)
        if min(map(len, found.values())) >= each:
            break
    return [name for names in found.values() for name in names[:each]]


def play(cluster: Cluster, streams: Sequence[str], images: Sequence[bytes], *, kill: bool) -> Run:
    """Sends every image to every stream, with no retries. The kill comes a third of the way in."""
    run = Run()

    def send(stream: str) -> None:
        for start in range(0, len(images), BATCH_SIZE):
            began = time.monotonic()
            try:
                answers = client.predict(images[start : start + BATCH_SIZE], stream=stream)
                run.answers.update(
                    {(stream, at): a.class_index for at, a in enumerate(answers, start)}
                )
            except AcclimateError:
                run.failed += 1
            run.waits.append(time.monotonic() - began)

    with (
        Client(str(cluster.base_url), api_key=KEY, retry_seconds=0) as client,
        ThreadPoolExecutor(len(streams)) as pool,
    ):
        sending = pool.map(send, streams)
        if kill:
            wait_until(lambda: len(run.answers) > len(streams) * len(images) / 3, 600)
            victim, killed_at = cluster.find_replicas()[0], time.monotonic()
            victim.kill()
            victim.wait()
            cluster.wait_for(2)
            run.seconds_to_replace = time.monotonic() - killed_at
        list(sending)
    return run
