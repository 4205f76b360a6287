"""Copies one store to another: as it is, or carried over to another model."""

import contextlib
import json
import secrets
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

from acclimate import LabelError, Labels, SettingError, StateError
from acclimate.errors import abridge, first_line
from acclimate.streams import FORMAT, Journal, StreamFactory, carry_over, read_labels
from acclimate.types import StreamKey
from acclimate_service.storage import Store, Write
from acclimate_service.storage.opening import find_default_folder, open_store, write_identity
from acclimate_service.storage.sqlite_file import FILE_NAME
from acclimate_service.storage.summaries import read_summary, write_summary

_SUMMARIES_A_READ = 1000


@dataclass(frozen=True)
class Migration:
    factory: StreamFactory
    renames: Mapping[str, str]


def open_existing(address: str) -> Store:
    if "://" not in address and not Path(address, FILE_NAME).expanduser().is_file():
        raise SettingError(f"There is no store in {address}: give the folder of {FILE_NAME}.")
    return open_store(address)


def copy_store(old: Store, new: Store, migration: Migration | None = None) -> Iterator[int]:
    """Yields each stream's count of labels. If it fails, it deletes the streams that it wrote."""
    identity, names = old.read_claims()
    if not identity:
        raise StateError(f"No server has kept streams in {old}.")
    former = Labels(json.loads(names or "[]"))
    if migration and _check_models(identity, migration):
        identity = write_identity(migration.factory)
        names = json.dumps(list(migration.factory.config.class_names))
    else:
        migration = None
    _check_room(old, new, identity, names)
    holder, written = secrets.token_hex(8), []
    try:
        for key, summary in _list_streams(old):
            # A stream may be deleted while a live store is read.
            if not (parts := old.read(key)[1]):
                continue
            write = Write(parts, summary or "{}")
            if migration:
                write = _migrate(key, parts, summary, former, migration)
            new.acquire(key, holder)
            if new.summarise(key) is not None:
                raise StateError(f"The stream {key.name!r} has just been made in {new}.")
            written.append(key)
            new.write(key, holder, write)
            yield info.labels if (info := read_summary(write.summary)) else 0
        for owner, shadow in old.read_shadows().items():
            new.write_shadow(owner, shadow)
    except BaseException:
        with contextlib.suppress(StateError):
            for key in written:
                new.delete(key, holder)
        raise
    finally:
        with contextlib.suppress(StateError):
            new.renew(holder, 0)


def read_stored_labels(store: Store, stream: str) -> dict[str, str | int]:
    """By image id. `stream` is its name, or its API key's name, a colon and its name."""
    found = [
        key for key, _ in _list_streams(store) if stream in (key.name, f"{key.owner}:{key.name}")
    ]
    if len(found) != 1:
        names = [repr(f"{key.owner}:{key.name}") for key in found]
        problem = f"several, so give one of {abridge(names)}" if found else "none"
        raise SettingError(f"Of streams named {stream!r}, {store} has {problem}.")
    former = dict(enumerate(json.loads(store.read_claims()[1] or "[]")))
    try:
        return read_labels(store.read(found[0])[1], former)
    except (LookupError, ValueError, TypeError) as error:
        raise StateError(f"The stream {stream!r} is damaged ({first_line(error)}).") from error


def describe_labels_left_behind(store: Store, factory: StreamFactory) -> str:
    """For a server on its default folder, if only that of other weights has labels."""
    own = find_default_folder(factory)
    with contextlib.suppress(StateError, OSError):
        if _has_labels(store):
            return ""
        files = sorted(own.parent.glob(f"*/{FILE_NAME}"), key=lambda each: -each.stat().st_mtime)
        for folder in (file.parent for file in files if file.parent != own):
            with (
                contextlib.suppress(StateError),
                contextlib.closing(open_store(str(folder))) as old,
            ):
                if _has_labels(old):
                    return (
                        "Labels that were given to other weights are left behind. To carry them "
                        "over, run this with the same model options:\n"
                        f"  acclimate state copy {shlex.join(map(str, (folder, own)))} --model M\n"
                    )
    return ""


def _has_labels(store: Store) -> bool:
    return any(getattr(read_summary(text), "labels", 0) for _, text in _list_streams(store))


def _list_streams(store: Store) -> Iterator[tuple[StreamKey, str]]:
    for owner in store.list_owners():
        for names in batched(store.list_names(owner), _SUMMARIES_A_READ, strict=False):
            summaries = store.read_summaries(owner, names)
            yield from ((StreamKey(owner, name), summaries.get(name, "")) for name in names)


def _check_models(identity: str, migration: Migration) -> bool:
    """Whether the streams have to change."""
    old, new = json.loads(identity), json.loads(write_identity(migration.factory))
    if old["format"] != FORMAT:
        raise StateError(f"The store has format {old['format']}: upgrade acclimate.")
    if old["weights"][1:] != new["weights"][1:]:
        raise SettingError(
            f"The store's features are from {' with '.join(old['models'][1:])}, and no pixels are "
            "stored to make others: give that as --generic."
        )
    # The same fingerprint does not show that weights which cannot be seen are the same.
    is_hidden = migration.factory.source.black_box
    return bool(old["weights"] != new["weights"] or migration.renames or is_hidden)


def _check_room(old: Store, new: Store, identity: str, names: str | None) -> None:
    taken = {key for key, _ in _list_streams(new)}
    if shared := [repr(key.name) for key, _ in _list_streams(old) if key in taken]:
        raise StateError(
            f"{new} already has the streams {abridge(shared)}, and nothing is overwritten: "
            "give an empty store, or delete those streams."
        )
    if json.loads(new.claim(identity))["weights"] != json.loads(identity)["weights"]:
        raise StateError(f"{new} belongs to other weights: give an empty store.")
    if names:
        new.claim_class_names(names)


def _migrate(
    key: StreamKey, parts: Mapping[str, bytes], summary: str, former: Labels, migration: Migration
) -> Write:
    # As when a server loads it: an old stream has no names of its own, but its summary shows some.
    shown = info.class_names if (info := read_summary(summary)) else {}
    names = ({} if former.has_moved(shown) else dict(enumerate(former.names))) | shown
    try:
        stream = carry_over(key.name, parts, migration.factory, names, migration.renames)
    except LabelError as error:
        raise LabelError(f"The stream {key.name!r} cannot be carried over: {error}.") from None
    except (LookupError, ValueError, TypeError) as error:
        raise StateError(
            f"The stream {key.name!r} is damaged ({first_line(error)}): delete it, and copy again."
        ) from error
    return Write(Journal(stream).collect(bulk=True, final=True), write_summary(stream.describe()))
