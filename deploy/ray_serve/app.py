"""Builds the application. From the clone's root: serve run deploy.ray_serve.app:build"""

from collections.abc import Mapping
from typing import Any

from ray import serve
from ray.serve.config import RequestRouterConfig

from acclimate import SettingError
from acclimate.options import check_choice
from acclimate_service.cli import read_environment
from acclimate_service.http.access import Access
from deploy.ray_serve.gateway import Gateway
from deploy.ray_serve.replica import Replica

_DEFAULTS = {"replicas": 2, "gateways": 2, "cpus": 2, "gpus": 0}
# Far above the service's own limits, whose prompt 429 is better than a wait in Ray's queue.
_ONGOING_REQUESTS = 4096
_QUIET = {"enable_access_log": False}


def build(arguments: Mapping[str, Any]) -> Any:
    """`cpus` and `gpus` are a replica's. All else is set in the environment, as for a server."""
    for name in arguments:
        check_choice("argument", name, _DEFAULTS)
    try:
        sizes = {name: float(value) for name, value in {**_DEFAULTS, **arguments}.items()}
    except ValueError as error:
        raise SettingError(f"Each of {', '.join(_DEFAULTS)} must be a number.") from error
    # Found here, a wrong setting is one line. In a replica, it would be many failed starts.
    server = read_environment()
    Access.decide(server, loopback_only=False)
    if "://" not in (server.state or ""):
        raise SettingError("Replicas share their streams: set ACCLIMATE_STATE to a Redis URL.")
    replica = serve.deployment(
        Replica,
        num_replicas=int(sizes["replicas"]),
        ray_actor_options={"num_cpus": sizes["cpus"], "num_gpus": sizes["gpus"]},
        max_ongoing_requests=_ONGOING_REQUESTS,
        request_router_config=RequestRouterConfig(
            request_router_class="ray.serve.experimental.consistent_hash_router.ConsistentHashRouter",
            # A busy replica's streams wait for it: anywhere else, they would have to move.
            request_router_kwargs={"num_fallback_replicas": 0},
        ),
        # A dead replica's streams wait until this check has found it.
        health_check_period_s=1,
        health_check_timeout_s=5,
        graceful_shutdown_timeout_s=90,
        logging_config=_QUIET,
    )
    gateway = serve.deployment(
        Gateway,
        num_replicas=int(sizes["gateways"]),
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=_ONGOING_REQUESTS,
        graceful_shutdown_timeout_s=90,
        logging_config=_QUIET,
    )
    return gateway.bind(replica.bind())
