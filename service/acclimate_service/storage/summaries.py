"""A stream's description as a store holds it, so that lists need not load the stream."""

import json
import time
from dataclasses import asdict, dataclass
from typing import Any

from pydantic import TypeAdapter, ValidationError

from acclimate import StreamInfo


@dataclass(frozen=True)
class Summary(StreamInfo):
    written: float | None = None
    """Seconds since 1970. The first release stored neither this nor `overrides`."""

    @property
    def class_names(self) -> dict[int, str]:
        """Of the stream's commonest classes, as they were when it was written."""
        return {c.class_index: c.label for c in self.signals.class_mix} if self.signals else {}

    def to_info(self, name: str) -> StreamInfo:
        fields: dict[str, Any] = vars(self) | {"name": name}
        del fields["written"]
        return StreamInfo(**fields)


_parse = TypeAdapter(Summary).validate_json


def write_summary(info: StreamInfo) -> str:
    return json.dumps(asdict(info) | {"written": time.time()})


def read_summary(text: str | None) -> Summary | None:
    """None if it is damaged."""
    try:
        return _parse(text or "")
    except ValidationError:
        return None
