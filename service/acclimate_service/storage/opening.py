"""Opens the store that `--state` names, and keeps streams in it while a server runs."""

import contextlib
import json
import pkgutil
from collections.abc import Collection, Iterator
from pathlib import Path

import platformdirs

from acclimate import SettingError
from acclimate.streams import FORMAT, StreamFactory
from acclimate_service.settings import Settings
from acclimate_service.storage import STORES, DiskFullError, Store
from acclimate_service.storage.health import Health, StoreHealth
from acclimate_service.storage.pool import DurablePool
from acclimate_service.storage.writer import BackgroundWriter


def open_store(address: str) -> Store:
    scheme, separator, _ = address.partition("://")
    if (kind := scheme if separator else "") not in STORES:
        raise SettingError(f"Cannot keep state in {scheme}://: give a folder, redis://... or none.")
    store: Store = pkgutil.resolve_name(STORES[kind])(address)
    return store


def write_identity(factory: StreamFactory) -> str:
    names = [Path(model.name).name for model in factory.encoder.models]
    weights = [model.fingerprint for model in factory.encoder.models]
    return json.dumps({"format": FORMAT, "models": names, "weights": weights})


def find_default_folder(factory: StreamFactory) -> Path:
    """One for each set of weights, so that trying another model just works."""
    name = "-".join(model.fingerprint[:12] for model in factory.encoder.models)
    return platformdirs.user_state_path("acclimate") / name


@contextlib.contextmanager
def open_pool(
    factory: StreamFactory, settings: Settings, owners: Collection[str] = ("",)
) -> Iterator[DurablePool]:
    with contextlib.closing(
        open_store(settings.state or str(find_default_folder(factory)))
    ) as store:
        identity = write_identity(factory)
        pool = DurablePool(factory, owners, settings, store, StoreHealth(store, identity))
        try:
            pool.health.check(pool.synchronise)
            # A switch to live is spent once the option agrees. No start ends a switch to shadow.
            for owner, shadow in list(pool.shadows.items()):
                if not (shadow or factory.options.shadow):
                    pool.set_shadow(owner, None)
        except DiskFullError as error:
            pool.health.note(Health.DOWN, error)
        with contextlib.closing(BackgroundWriter(pool)):
            yield pool
