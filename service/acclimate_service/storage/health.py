"""The one owner of a store's health."""

import enum
import json
import logging
import threading
from collections.abc import Callable

from acclimate import StateError
from acclimate_service.storage import Store

logger = logging.getLogger(__name__)


class Health(enum.Enum):
    OK = enum.auto()
    UNWRITABLE = enum.auto()
    """It answers, but refuses writes, as when it is full."""
    DOWN = enum.auto()
    """It does not answer, so no request waits for it."""


class StoreHealth:
    def __init__(self, store: Store, identity: str) -> None:
        self._store, self._identity = store, identity
        self._token: str | None = None
        self._faults: dict[Health, StateError | None] = {Health.DOWN: None, Health.UNWRITABLE: None}
        self._lock = threading.Lock()

    @property
    def status(self) -> Health:
        return next((status for status, fault in self._faults.items() if fault), Health.OK)

    @property
    def fault(self) -> StateError | None:
        return self._faults.get(self.status)

    @property
    def is_failing(self) -> bool:
        return self.status is not Health.OK

    def check(self, synchronise: Callable[[bool], None]) -> None:
        """Raises if the store is down. `synchronise` is told whether it may have lost writes."""
        if has_lost := self._store.ping() != self._token:
            self._check_identity()
        # Asked again, since claiming an empty store changes it.
        token = self._store.ping() if has_lost else self._token
        synchronise(has_lost)
        self._token = token
        self.note(Health.DOWN, None)

    def note(self, status: Health, fault: StateError | None) -> None:
        """Enters that state for this reason, or with None leaves it."""
        with self._lock:
            was_failing, self._faults[status] = self.is_failing, fault
            if fault and not was_failing:
                logger.error("%s Predictions go on; feedback is refused.", fault)
            elif was_failing and not self.is_failing:
                logger.info("The store works again.")

    def require_reachable(self) -> None:
        if fault := self._faults[Health.DOWN]:
            raise StateError(str(fault))

    def _check_identity(self) -> None:
        try:
            stored, served = map(json.loads, (self._store.claim(self._identity), self._identity))
        except ValueError:
            raise StateError(
                f"The record of the models in {self._store} is damaged. If these are the models "
                "that wrote the store, delete its table or key `identity`, and start again."
            ) from None
        if stored["format"] != served["format"]:
            raise StateError(
                f"The state in {self._store} has format {stored['format']}, and this release "
                f"reads {served['format']}: upgrade acclimate, or give another --state."
            )
        if stored["weights"] != served["weights"]:
            raise StateError(
                f"The state in {self._store} is from other weights or preprocessing "
                f"({' with '.join(stored['models'])}): serve those, or give another --state. "
                "`acclimate state copy OLD NEW --model ...` carries its labels over to a new model."
            )
