"""The Ray Serve application, on a real cluster of two replicas with a real Redis."""

import base64

import httpx
import pytest

from acclimate import Client
from benchmarks.faults.cluster import KEY, running_cluster
from benchmarks.faults.failover import BATCH_SIZE, play, spread_streams
from benchmarks.harness import RedisServer, wait_until
from tests.helpers import files, picture, pictures, saved


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as running:
        yield running


@pytest.fixture(scope="module")
def cluster(tiny, redis):
    settings = {"state": redis.address, "precision": "fp32", "log_level": "warning"}
    with running_cluster(tiny | settings | {"max_body_mb": 2}) as running:
        yield running


def teach(cluster, stream):
    (prediction,) = cluster.post(f"/predict?stream={stream}", files=files(999)).json()[
        "predictions"
    ]
    labels = {"labels": [{"id": prediction["id"], "label": "dog"}]}
    assert cluster.post(f"/feedback?stream={stream}", json=labels).json()["labels"] == 1


def test_it_is_the_same_api_and_every_route_finds_the_streams_replica(cluster, adapter):
    expected = [each.confidence for each in adapter.predict(pictures(1, 2))]
    for name in spread_streams(cluster, "api", 1):
        held = cluster.count_streams()
        reply = cluster.post("/predict", params={"stream": name}, files=files(1, 2)).json()
        assert [each["confidence"] for each in reply["predictions"]] == pytest.approx(expected)
        data = [base64.b64encode(saved(picture(3))).decode()]
        tensor = {"name": "images", "datatype": "BYTES", "shape": [1], "data": data}
        body = {"parameters": {"sequence_id": name}, "inputs": [tensor]}
        assert cluster.post("/v2/models/acclimate/infer", json=body).is_success
        assert cluster.count_streams() == held
        assert cluster.get(f"/streams/{name}").json()["bank_size"] == 3
    assert "<title>" in cluster.get("/").text
    assert httpx.get(f"{cluster.base_url}/health/ready").is_success
    assert httpx.get(f"{cluster.base_url}/streams").status_code == 401
    assert cluster.post("/predict", content=bytes(3 << 20)).status_code == 413
    assert "error" in cluster.post("/v2/models/acclimate/infer", content=b"{").json()

    def count_refusals():
        metrics = cluster.read_metrics().items()
        found = (
            (key[-1], n)
            for key, n in metrics
            if key[0] == "acclimate_errors_total" and key[-2] == "gateway"
        )
        return sorted(status for status, count in found for _ in range(int(count)))

    wait_until(lambda: [each for each in count_refusals() if each != "503"] == ["401", "413"])


def test_a_stream_can_be_copied_to_either_replica(cluster):
    names = spread_streams(cluster, "copy", 1)
    with Client(str(cluster.base_url), api_key=KEY) as client:
        client.configure("original", classes=["cat", "dog"])
        teach(cluster, "original")
        expected = client.predict(pictures(5), stream="original", learn=False)
        for name in names:
            client.forget(name)
            assert client.configure(name, copy_of="original", frozen=True).labels == 1
            assert client.predict(pictures(5), stream=name) == expected
        teach(cluster, "original")
        assert client.describe("original").images == 2


def test_streams_carry_on_when_a_replica_dies_and_when_the_count_changes(cluster):
    streams = spread_streams(cluster, "fault", 3)
    for stream in streams:
        teach(cluster, stream)
    images = [saved(picture(seed)) for seed in range(12 * BATCH_SIZE)]
    run = play(cluster, streams, images, kill=True)
    assert (run.failed, len(run.answers)) == (0, len(streams) * len(images))

    def post_to_all(seed):
        """The new replica's streams are still held by the old one, which must hand them over."""
        for stream in streams:
            teach(cluster, stream)
            cluster.post(f"/predict?stream={stream}", files=files(seed)).raise_for_status()
        return [cluster.get(f"/streams/{stream}").json() for stream in streams]

    assert [cluster.get(f"/streams/{stream}").json()["labels"] for stream in streams] == [1] * 6
    sizes = [each["bank_size"] for each in post_to_all(1000)]
    for step, replicas in enumerate((1, 2), 1):
        cluster.scale(replicas)
        assert [each["bank_size"] - step for each in post_to_all(1000 + step)] == sizes


def test_with_no_replica_a_request_is_refused_and_does_not_wait(cluster, redis):
    # Without its store, no replacement can start.
    with redis.broken():
        for replica in cluster.find_replicas():
            replica.kill()
        refusal = cluster.post("/predict", files=files(1), timeout=60)
    assert (refusal.status_code, refusal.json()["detail"]) == (503, "No replica is running.")
    with Client(str(cluster.base_url), api_key=KEY, retry_seconds=120) as client:
        assert len(client.predict(pictures(1))) == 1
