"""Makes an adapter's streams durable, for as long as a server runs."""

import contextlib
from collections.abc import Iterator, Mapping
from functools import partial

from acclimate import Adapter
from acclimate.journal import Journal
from acclimate_service.storage.durable import DurableRegistry
from acclimate_service.storage.keeper import Keeper
from acclimate_service.storage.opening import (
    check_identity,
    default_folder,
    describe_models,
    open_store,
)


@contextlib.contextmanager
def keep_streams(adapter: Adapter, address: str | None) -> Iterator[Keeper | None]:
    """`address` is a folder, a Redis URL, "none", or None for the user's state folder."""
    if address == "none":
        yield None
        return
    encoder, identity = adapter.encoder, describe_models(adapter.encoder)
    with contextlib.closing(open_store(address or str(default_folder(encoder)))) as store:
        check_identity(store, identity)
        adapter.registry = DurableRegistry(adapter.registry, store, partial(_restore, adapter))
        _restore_shadows(adapter, adapter.registry)
        with contextlib.closing(Keeper(adapter.registry, identity)) as keeper:
            yield keeper


def _restore_shadows(adapter: Adapter, registry: DurableRegistry) -> None:
    """A switch holds until the server's own option agrees with it."""
    registry.read_shadows()
    for owner, shadow in list(registry.shadows.items()):
        if shadow == adapter.shadow_by_default:
            registry.set_shadow(owner, None)


def _restore(adapter: Adapter, name: str, parts: Mapping[str, bytes]) -> Journal:
    journal = Journal.restore(
        name,
        parts,
        search=adapter.search,
        create_learner=adapter.create_learner,
        device=adapter.encoder.device,
        class_names=adapter.labels.names,
    )
    adapter.apply_defaults(journal.stream)
    return journal
