"""The peer on mosec: MessagePack, decoding in processes of its own, and dynamic batching."""

import os
from typing import Any

import mosec
import msgspec
import torch

from benchmarks.speed.peer_model import Decoder, Models


class Decode(mosec.Worker):  # type: ignore[misc]
    def __init__(self) -> None:
        torch.set_num_threads(1)
        self._decode = Decoder()

    def deserialize(self, data: bytes) -> Any:
        return msgspec.msgpack.decode(data)

    def forward(self, request: dict[str, Any]) -> tuple[str, Any]:
        return request["stream"], self._decode(request["images"]).numpy()


class Infer(mosec.Worker):  # type: ignore[misc]
    def __init__(self) -> None:
        self._models = Models()

    def forward(self, requests: list[tuple[str, Any]]) -> list[Any]:
        return self._models([(stream, torch.from_numpy(crops)) for stream, crops in requests])


if __name__ == "__main__":
    server = mosec.Server()
    server.append_worker(Decode, num=max(1, (os.cpu_count() or 1) - 2))
    server.append_worker(Infer, max_batch_size=8, max_wait_time=2)
    server.run()
