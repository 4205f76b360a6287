"""One replica: the same application as `acclimate serve`, reached through Ray."""

import asyncio
import contextlib
from collections.abc import Mapping

from ray import serve
from ray.serve.exceptions import DeploymentUnavailableError

from acclimate import StateError
from acclimate.types import StreamKey
from acclimate_service.cli import read_environment
from acclimate_service.http.access import Access
from acclimate_service.telemetry.logs import log_as_json
from deploy.ray_serve.messages import Call, Reply


class Replica:
    def __init__(self) -> None:
        self._stack = contextlib.ExitStack()
        settings = read_environment()
        access = Access.decide(settings, loopback_only=False)
        log_as_json(settings.log_level)
        # Imported here, so that gateways never load torch.
        from acclimate_service.app import assemble

        self._service = self._stack.enter_context(assemble(settings, access))
        assert self._service.pool
        self._pool = self._service.pool
        self._pool.ask_holder = self._ask_for
        context = serve.get_replica_context()
        self._name = context.replica_id.unique_id
        self._everyone = serve.get_deployment_handle(context.deployment, context.app_name)

    async def answer(self, call: Call) -> Reply:
        return await call.put_to(self._service.app)

    async def greet(self) -> None:
        """Lets a gateway find out whether any replica runs."""

    async def read_metrics(self, call: Call) -> tuple[str, str]:
        return self._name, (await self.answer(call)).body.decode()

    async def count_refusals(self, counts: Mapping[tuple[str, int], int]) -> None:
        for (method, status), count in counts.items():
            self._service.pipeline.metrics.count_replies(method, "gateway", status, count)

    async def hand_over(self, key: StreamKey, asker: str) -> None:
        # Not on the pipeline's workers: all of them could be waiting for streams from the asker.
        if asker != self._name:
            with contextlib.suppress(StateError):
                await asyncio.to_thread(self._pool.hand_over, key)

    async def check_health(self) -> None:
        if not self._service.pipeline.health.is_healthy:
            raise RuntimeError("The models fail on every input.")

    def __del__(self) -> None:
        """Ray Serve calls it once the replica has drained."""
        self._stack.close()

    def _ask_for(self, key: StreamKey) -> None:
        # A holder that has died cannot answer, and its lease runs out instead.
        with contextlib.suppress(DeploymentUnavailableError, TimeoutError):
            asking = self._everyone.broadcast("hand_over", key, self._name)
            asking.results(timeout_s=1, return_exceptions=True)
