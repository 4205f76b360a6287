"""Requests made up from the OpenAPI spec, and damaged images."""

import random
import subprocess
import sys
import tempfile
from collections import Counter

from benchmarks.faults.pictures import FORMATS, damage, draw_file
from benchmarks.harness import Server

_HANG_SECONDS = 30


def run_schemathesis(server: Server, examples: int) -> subprocess.CompletedProcess[str]:
    """It exits with 0 unless it got a 5xx, a reply that breaks the spec, or none in time."""
    line = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.base_url}/openapi.json"]
    line += ["--checks", "not_a_server_error,response_schema_conformance", "--seed", "0"]
    line += ["--max-examples", str(examples), "--request-timeout", str(_HANG_SECONDS)]
    with tempfile.TemporaryDirectory() as folder:
        return subprocess.run(line, capture_output=True, text=True, cwd=folder, check=False)


def post_damaged_images(server: Server, each_format: int) -> Counter[int]:
    """How often each status came back."""
    rng, statuses = random.Random(0), Counter[int]()
    for name in FORMATS:
        sound = draw_file(rng, format=name)
        for _ in range(each_format):
            files = {"images": ("image", damage(sound, rng))}
            reply = server.post("/predict?stream=damaged", files=files, timeout=_HANG_SECONDS)
            statuses[reply.status_code] += 1
    return statuses
