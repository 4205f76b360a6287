"""A stream's description as a store holds it, so that lists need not load the stream."""

import json
from dataclasses import asdict

from pydantic import TypeAdapter, ValidationError

from acclimate import StreamInfo

read_summary = TypeAdapter(StreamInfo).validate_json


def write_summary(info: StreamInfo) -> str:
    return json.dumps(asdict(info))


def read_class_names(summary: str | None) -> dict[int, str]:
    """Of the stream's commonest classes, as they were when it was written."""
    try:
        signals = read_summary(summary or "").signals
    except ValidationError:
        return {}
    return {each.class_index: each.label for each in signals.class_mix} if signals else {}
