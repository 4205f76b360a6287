"""Opens the store that `--state` names, and checks that it belongs to the served models."""

import json
import pkgutil
from collections.abc import Sequence
from pathlib import Path

import platformdirs

from acclimate import SettingError, StateError
from acclimate.engines.encoder import Encoder
from acclimate.streams.journal import FORMAT
from acclimate_service.storage import STORES, Store


def open_store(address: str) -> Store:
    scheme, separator, _ = address.partition("://")
    if (kind := scheme if separator else "") not in STORES:
        raise SettingError(f"Cannot keep state in {scheme}://: give a folder, redis://... or none.")
    store: Store = pkgutil.resolve_name(STORES[kind])(address)
    return store


def default_folder(encoder: Encoder) -> Path:
    """One for each set of weights, so that trying another model just works."""
    name = "-".join(model.fingerprint[:12] for model in encoder.models)
    return platformdirs.user_state_path("acclimate") / name


def write_identity(encoder: Encoder) -> str:
    names = [Path(model.name).name for model in encoder.models]
    weights = [model.fingerprint for model in encoder.models]
    return json.dumps({"format": FORMAT, "models": names, "weights": weights})


def check_identity(store: Store, identity: str) -> None:
    stored, served = json.loads(store.claim(identity)), json.loads(identity)
    if stored["format"] != served["format"]:
        raise StateError(
            f"The state in {store} has format {stored['format']}, and this release reads "
            f"{served['format']}: upgrade acclimate, or give another --state."
        )
    if stored["weights"] != served["weights"]:
        raise StateError(
            f"The state in {store} is from other weights or preprocessing "
            f"({' with '.join(stored['models'])}): serve those, or give another --state."
        )


def recall_class_names(store: Store, names: Sequence[str]) -> Sequence[str]:
    """The first that the store was used with. The labels of older streams are indices into them."""
    try:
        return list(json.loads(store.claim_class_names(json.dumps(list(names)))))
    except StateError:  # A full store must still open, so that streams can be deleted.
        return names
