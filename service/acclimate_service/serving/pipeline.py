"""The way of a request: admit, decode, encode, then answer in its stream."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from acclimate import Prediction
from acclimate.options import NO_LEARNER
from acclimate.streams import Encoded, Metadata, Outcome, Router, StreamManager
from acclimate.types import StreamKey
from acclimate_service.serving.admission import Admission
from acclimate_service.serving.batcher import Batcher
from acclimate_service.serving.decoding import Decoder, Images
from acclimate_service.serving.health import ModelHealth
from acclimate_service.serving.workers import Kind, Workers
from acclimate_service.settings import Settings
from acclimate_service.telemetry.metrics import Metrics

# No stream has an empty name.
_SLOW_READS = StreamKey("", "")
_NO_METADATA = Metadata()
_CALLS_AT_ONCE = 32


class Pipeline:
    def __init__(self, manager: StreamManager, settings: Settings) -> None:
        manager.warm_up()
        self.manager = manager
        self.admission = Admission(manager.pool, settings.max_queue)
        self.health = ModelHealth(manager)
        self.metrics = Metrics(
            manager,
            settings.stream_series,
            count_waiting=self.admission.waiting.used.total,
            is_ready=lambda: self.health.is_healthy,
        )
        self._decoder = Decoder(manager)
        self._batcher = Batcher(manager, self.metrics)
        self._workers = Workers()
        self._callers = ThreadPoolExecutor(_CALLS_AT_ONCE, "model-server")
        self.take_place = self._workers.queue

    async def predict(
        self,
        images: Images,
        key: StreamKey,
        *,
        top_k: int,
        explain: bool = False,
        learn: bool = True,
        metadata: Metadata = _NO_METADATA,
        place: Awaitable[object] | None = None,
    ) -> list[Prediction]:
        """An item may be the error that reading it raised, to be reported with the others.
        `place` is from `take_place`, for a request that arrived before its images were ready.
        """
        queued = contextlib.nullcontext(place) if place else self.take_place(key)
        pool, run = self.manager.pool, partial(self._workers.run, key)
        with self.admission.admit(key, len(images)), queued as earlier_changes:
            async with self.health.watch():
                router = self.manager.find_router(key) if learn and not explain else None
                batch = await self.encode(key, images, metadata, router)
                await earlier_changes
                if key not in pool.streams:
                    # Only the stream itself can say whether the batch completes a step.
                    await run(lambda: "slow", partial(pool.preload, key))
                answer = partial(
                    self._answer, key, batch, top_k=top_k, explain=explain, learn=learn
                )
                outcome = await run(partial(self._choose_worker, key, len(batch)), answer)
            if outcome.is_behind:
                await self._workers.start(key, "refit", partial(self.manager.catch_up, key))
        return outcome.predictions

    async def encode(
        self, key: StreamKey, images: Images, metadata: Metadata, router: Router | None
    ) -> Encoded:
        exact = self.manager.is_shadow(key)
        with self.metrics.stage_seconds.labels("decode").time():
            prepared = await self._decoder.prepare(key, images, exact=exact, lazy=bool(router))
        attach = partial(self.manager.encoder.attach, prepared, metadata)
        if self.manager.encoder.source.origin in ("remote", "external"):
            attached = await asyncio.wrap_future(self._callers.submit(attach))
        else:
            attached = attach()
        return await self._batcher.encode(key, attached, router)

    async def change[T](self, call: Callable[..., T], key: StreamKey, *arguments: Any) -> T:
        """Calls a method of the manager, after the stream's earlier batches and changes."""
        with self._workers.queue(key) as earlier_changes:
            await earlier_changes
            return await self._workers.run(key, lambda: "slow", partial(call, key, *arguments))

    async def read[T](self, call: Callable[..., T], key: StreamKey, *arguments: Any) -> T:
        """For quick reads, which need not wait for the store if the stream is in memory."""
        streams, work = self.manager.pool.streams, partial(call, key, *arguments)
        return await self._workers.run(key, lambda: "quick" if key in streams else "slow", work)

    async def read_slowly[T](self, call: Callable[[StreamKey], T], key: StreamKey) -> T:
        """For costly views. They take turns with each other, and with no stream."""
        return await self._workers.run(_SLOW_READS, lambda: "slow", partial(call, key))

    def close(self) -> None:
        self._callers.shutdown()
        self._batcher.close()
        self._workers.close()

    def _choose_worker(self, key: StreamKey, images: int) -> Kind:
        stream, settings = self.manager.pool.streams.get(key), self.manager.pool.peek_settings(key)
        if settings.learner == NO_LEARNER:
            return "quick" if stream else "slow"
        learning = stream and stream.learning
        room = learning.step_images - learning.gathered if learning else settings.step_images
        return "step" if images >= room else "slow"

    def _answer(self, key: StreamKey, batch: Encoded, **options: Any) -> Outcome:
        with self.metrics.stage_seconds.labels("label").time():
            outcome = self.manager.answer(key, batch, defer=True, **options)
        self.metrics.count_outcome(outcome)
        return outcome
