"""Kills a loaded server at random moments, and checks what each restart finds."""

import contextlib
import random
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import httpx

from benchmarks.faults.pictures import draw_file
from benchmarks.harness import RedisServer, Server, as_form, serving

_ROWS_LOST_SECONDS = 5


@dataclass
class StreamUser:
    """Uses one stream, and remembers what the server acknowledged."""

    stream: str
    learner: str
    labelled_share: float
    rng: random.Random
    labelled: list[tuple[bytes, int]] = field(default_factory=list)
    answered_at: list[float] = field(default_factory=list)
    """For each image that the stream must have counted, if that was long enough ago."""

    def work(self, server: Server, tally: Counter[str]) -> None:
        query = {"stream": self.stream}
        with contextlib.suppress(httpx.TransportError):
            server.put(f"/streams/{self.stream}", json={"learner": self.learner, "step_images": 8})
            while True:
                files = [draw_file(self.rng) for _ in range(4)]
                reply = server.post("/predict", params=query, files=as_form(files))
                reply.raise_for_status()
                self.answered_at += [time.monotonic()] * len(files)
                if self.rng.random() < self.labelled_share:
                    label = {
                        "id": reply.json()["predictions"][0]["id"],
                        "label": self.rng.randrange(3),
                    }
                    reply = server.post("/feedback", params=query, json={"labels": [label]})
                    tally[f"feedback {reply.status_code}"] += 1
                    if reply.is_success:
                        self.labelled.append((files[0], label["label"]))
                time.sleep(0.03)

    def check(self, server: Server, killed_at: float, tally: Counter[str]) -> None:
        reply = server.get(f"/streams/{self.stream}")
        stored = reply.json()["images"] if reply.is_success else 0
        due = sum(at < killed_at - _ROWS_LOST_SECONDS for at in self.answered_at)
        tally["images older than 5 s"] += sum(
            0 < at < killed_at - _ROWS_LOST_SECONDS for at in self.answered_at
        )
        tally["images lost though older than 5 s"] += max(0, due - stored)
        if self.labelled:
            files, labels = zip(*self.labelled[-100:], strict=True)
            query = {"stream": self.stream}
            # A label wins over any model, and a stream that cannot be read refuses feedback.
            answers = server.post("/predict", params=query, files=as_form(list(files))).json()
            found = [(each["class_index"], each["confidence"]) for each in answers["predictions"]]
            tally["labels lost"] += sum(a != (b, 1) for a, b in zip(found, labels, strict=True))
            info = server.post("/feedback", params=query, json={"labels": []})
            tally["unreadable streams"] += not info.is_success
            if info.is_success:
                tally["labels lost"] += max(0, len(self.labelled) - info.json()["labels"])
                stored = info.json()["images"]
        self.answered_at = [0.0] * stored


def kill_repeatedly(
    flags: Sequence[object], kills: int, redis: RedisServer | None = None
) -> Counter[str]:
    """With `redis`, every fifth round also kills and restarts that, under load."""
    rng, tally, killed_at = random.Random(0), Counter[str](), 0.0
    # Feedback writes a stream's rows too, so one stream has none.
    users = [("plain", "none", 0.3), ("learning", "tent", 0.3), ("unlabelled", "none", 0.0)]
    clients = [StreamUser(*each, random.Random(each[0])) for each in users]
    for number in range(kills + 1):
        with serving(*flags) as server, ThreadPoolExecutor() as pool:
            for client in clients:
                client.check(server, killed_at, tally)
            if number == kills:
                break
            working = [pool.submit(client.work, server, tally) for client in clients]
            if redis and number % 5 == 4:
                time.sleep(rng.random())
                with redis.broken():
                    time.sleep(rng.random())
                tally["Redis restarts"] += 1
            time.sleep(rng.uniform(7, 9) if number % 10 == 1 else rng.uniform(0.05, 1.5))
            killed_at = time.monotonic()
            server.process.kill()
            tally["kills"] += 1
            for each in working:
                each.result()
    return tally
