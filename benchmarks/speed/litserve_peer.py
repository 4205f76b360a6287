"""The peer on LitServe: base64 in JSON, and dynamic batching."""

import base64
import sys
from typing import Any

import litserve
from torch import Tensor

from benchmarks.speed.peer_model import Decoder, Models


class Api(litserve.LitAPI):  # type: ignore[misc]
    def setup(self, device: str) -> None:
        self._decode, self._models = Decoder(), Models()

    def decode_request(self, request: dict[str, Any]) -> tuple[str, Tensor]:
        return request["stream"], self._decode(list(map(base64.b64decode, request["images"])))

    def batch(self, inputs: list[Any]) -> list[Any]:
        return inputs

    def predict(self, requests: list[tuple[str, Tensor]]) -> list[Any]:
        return self._models(requests)


if __name__ == "__main__":
    server = litserve.LitServer(
        Api(max_batch_size=8, batch_timeout=0.002), devices=1, timeout=False
    )
    server.run("127.0.0.1", int(sys.argv[1]), log_level="warning", generate_client_file=False)
