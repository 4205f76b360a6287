"""Makes an adapter's streams durable, for as long as a server runs."""

import contextlib
from collections.abc import Iterator

from acclimate import Adapter
from acclimate_service.storage.opening import (
    check_identity,
    default_folder,
    open_store,
    recall_class_names,
    write_identity,
)
from acclimate_service.storage.pool import DurableRegistry
from acclimate_service.storage.writer import Keeper


@contextlib.contextmanager
def keep_streams(adapter: Adapter, address: str | None) -> Iterator[Keeper | None]:
    """`address` is a folder, a Redis URL, "none", or None for the user's state folder."""
    if address == "none":
        yield None
        return
    encoder, identity = adapter.encoder, write_identity(adapter.encoder)
    with contextlib.closing(open_store(address or str(default_folder(encoder)))) as store:
        check_identity(store, identity)
        names = recall_class_names(store, adapter.labels.names), adapter.labels.names
        adapter.registry = DurableRegistry(adapter.registry, store, adapter.factory.restore, names)
        _restore_shadows(adapter, adapter.registry)
        with contextlib.closing(Keeper(adapter.registry, identity)) as keeper:
            yield keeper


def _restore_shadows(adapter: Adapter, registry: DurableRegistry) -> None:
    """A switch to live is spent once the option agrees. No start ends a switch to shadow."""
    registry.read_shadows()
    for owner, shadow in list(registry.shadows.items()):
        if not (shadow or adapter.shadow_by_default):
            registry.set_shadow(owner, None)
