"""A real Ray cluster on this machine, serving the application of the KubeRay manifest."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil
import yaml

from benchmarks.harness import Server, find_free_port, wait_until

ROOT = Path(__file__).parents[2]
KEY = "cluster-key"


class Cluster(Server):
    def scale(self, replicas: int) -> None:
        """Returns once that many replicas run."""
        assert self.process.stdin
        print(replicas, file=self.process.stdin, flush=True)
        self.wait_for(replicas)

    def wait_for(self, replicas: int) -> None:
        def are_serving() -> bool:
            if self.process.poll() is not None:
                raise ChildProcessError(f"the cluster exited with {self.process.returncode}")
            return len(self.find_replicas()) == replicas == len(self.count_streams())

        wait_until(are_serving, 300)

    def count_streams(self) -> dict[str, float]:
        """In memory, by replica."""
        with contextlib.suppress(Exception):
            metrics = self.read_metrics().items()
            return {key[1]: value for key, value in metrics if key[0] == "acclimate_streams"}
        return {}

    def find_replicas(self) -> list[psutil.Process]:
        found = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                found += [child] * ("acclimate:Replica" in " ".join(child.cmdline()))
        return found


@contextlib.contextmanager
def running_cluster(
    settings: Mapping[str, object], replicas: int = 2, cpus: int = 1
) -> Iterator[Cluster]:
    """`settings` are named as the options of `serve`."""
    port = find_free_port()
    env = {f"ACCLIMATE_{name.upper()}": str(value) for name, value in settings.items()}
    env |= {"ACCLIMATE_API_KEY": KEY, "PYTHONPATH": str(ROOT)}
    # No usage reports, and a node address on loopback.
    env |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    # By default its workers give way to every other process, and starve on a busy machine.
    env |= {"RAY_worker_niceness": "0"}
    with (
        subprocess.Popen(
            [sys.executable, "-m", __name__, str(port), str(cpus)],
            stdin=subprocess.PIPE,
            stdout=sys.stderr,
            text=True,
            env=os.environ | env,
        ) as process,
        Cluster(
            base_url=f"http://127.0.0.1:{port}",
            headers={"Authorization": f"Bearer {KEY}"},
            timeout=300,
        ) as cluster,
    ):
        cluster.process = process
        cluster.scale(replicas)
        yield cluster


def _read_config(replicas: int, cpus: int) -> Any:
    manifest = yaml.safe_load((ROOT / "deploy/ray_serve/kuberay.yaml").read_text())
    config = yaml.safe_load(manifest["spec"]["serveConfigV2"])
    (application,) = config["applications"]
    application["args"] = {"gateways": 1, "cpus": cpus, "gpus": 0}
    application["deployments"][0]["num_replicas"] = replicas
    return config


def _drive(port: int, cpus: int) -> None:
    """Deploys anew for each count of replicas on standard input, as `serve deploy` would."""
    import ray
    from ray import serve
    from ray.serve.schema import ServeDeploySchema

    # A short path, since it holds sockets.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        # Without this file in its home, Ray asks the clouds' metadata services where it runs.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
        os.environ["HOME"] = folder
        ray.init(
            "local",
            num_cpus=4,
            object_store_memory=200 << 20,
            include_dashboard=False,
            _node_ip_address="127.0.0.1",
            _temp_dir=folder,
        )
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        for line in sys.stdin:
            config = ServeDeploySchema.model_validate(_read_config(int(line), cpus))
            serve.context._get_global_client().deploy_apps(config)
        ray.shutdown()


if __name__ == "__main__":
    _drive(*map(int, sys.argv[1:]))
