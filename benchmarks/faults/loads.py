"""Too many requests at once, and very many over time."""

import asyncio
import gc
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np

from benchmarks.faults.pictures import draw_file
from benchmarks.harness import Server, as_form, measure_resident_mb
from benchmarks.speed.scenes import File
from benchmarks.speed.servers import reach_acclimate
from benchmarks.speed.traffic import Traffic

_IMAGES = 8


async def overload(server: Server, seconds: float) -> dict[str, object]:
    rng = random.Random(0)
    files = [draw_file(rng, (400, 300)) for _ in range(4096)]
    running = reach_acclimate(server)
    async with Traffic.open(running, "calm", list(map(File, files))) as traffic:
        await traffic.saturate(_IMAGES, clients=4, seconds=1)
        calm = await traffic.saturate(_IMAGES, clients=4, seconds=4)
    # A collection in this process would be timed as the server's delay.
    gc.freeze()
    statuses, latencies, probes, memory = Counter[int](), [], [], [measure_resident_mb(running.pid)]

    async def post_at(due: float) -> None:
        await asyncio.sleep(due - time.perf_counter())
        request = running.post("overload", rng.sample(files, _IMAGES))
        request.read()
        # A client each: one pool of hundreds of connections would be the bottleneck.
        async with httpx.AsyncClient(timeout=300, verify=False) as client:
            statuses[status := (await client.send(request)).status_code] += 1
        latencies.append((status, time.perf_counter() - due))

    def watch(until: float) -> None:
        while time.perf_counter() < until:
            for path in ("/health/live", "/health/ready", "/metrics"):
                probes.append(server.get(path).raise_for_status().elapsed.total_seconds())
            memory.append(measure_resident_mb(running.pid))
            time.sleep(0.2)

    started, interval = time.perf_counter() + 0.5, _IMAGES / calm / 10
    posts = map(post_at, started + np.arange(0, seconds, interval))
    await asyncio.gather(asyncio.to_thread(watch, started + seconds), *posts)
    slowest = {code: max(s for status, s in latencies if status == code) for code in statuses}
    return {
        "sustainable images per second": round(calm),
        "replies": dict(statuses),
        "slowest reply, s": {code: round(float(each), 2) for code, each in slowest.items()},
        "probes, ms (p50, p99, slowest)": np.percentile(probes, [50, 99, 100]).round(3) * 1000,
        "MB before, half-way, most": np.round([memory[0], memory[len(memory) // 2], max(memory)]),
        "status afterwards": server.post("/predict", content=files[0]).status_code,
    }


def soak(server: Server, images: int) -> list[int]:
    """Resident MB over each tenth of the images, which come in requests of changing sizes."""

    def post(seed: int) -> tuple[int, float]:
        rng = random.Random(seed)
        # Mostly small, and now and then several megapixels.
        sides = [min(3000, int(48 * rng.paretovariate(1.1))) for _ in range(rng.randint(1, 64))]
        sizes = [(side, int(side * rng.uniform(0.5, 1.5))) for side in sides]
        files = [draw_file(rng, size, "JPEG" if rng.random() < 0.9 else "BMP") for size in sizes]
        server.post(f"/predict?stream=s{seed % 3}", files=as_form(files)).raise_for_status()
        return len(files), measure_resident_mb(server.process.pid)

    requests, total = 0, 0
    samples: list[float] = []
    with ThreadPoolExecutor(4) as clients:
        while total < images:
            for count, resident in clients.map(post, range(requests, requests := requests + 32)):
                total += count
                samples.append(resident)
    return [round(float(np.median(tenth))) for tenth in np.array_split(samples, 10)]


def open_streams(server: Server, count: int) -> dict[str, object]:
    """Posts to many streams, and then to the first again."""

    def post(number: int) -> None:
        file = draw_file(random.Random(number))
        server.post(f"/predict?stream=s{number % count}", content=file).raise_for_status()

    resident = []
    with ThreadPoolExecutor(4) as clients:
        for fifth in np.array_split(range(count + 1), 5):
            list(clients.map(post, fifth.tolist()))
            resident.append(round(measure_resident_mb(server.process.pid)))
    return {
        "resident MB after each fifth": resident,
        "streams": len(server.get("/streams").json()["streams"]),
        "in memory": server.read_metrics()["acclimate_streams",],
        "rows of the first": server.get("/streams/s0").json()["bank_size"],
    }
