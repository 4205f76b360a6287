"""A stream's description as a store holds it, so that lists need not load the stream."""

import json
from dataclasses import asdict

from pydantic import TypeAdapter

from acclimate import StreamInfo

read_summary = TypeAdapter(StreamInfo).validate_json


def write_summary(info: StreamInfo) -> str:
    return json.dumps(asdict(info))
