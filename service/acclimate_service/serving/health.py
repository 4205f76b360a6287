"""Tells a request that breaks the models from models that are broken."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

from acclimate.errors import AcclimateError, ModelError, first_line
from acclimate.streams import StreamManager

logger = logging.getLogger(__name__)


class ModelHealth:
    def __init__(self, manager: StreamManager) -> None:
        self._manager = manager
        self.is_healthy = True

    @contextlib.asynccontextmanager
    async def watch(self) -> AsyncIterator[None]:
        """Around a prediction. Only failing on images of our own too blames the models."""
        try:
            yield
        except Exception as error:
            if isinstance(error, AcclimateError) and not isinstance(error, ModelError):
                raise
            logger.exception("A request failed in the models.")
            try:
                await asyncio.to_thread(self._manager.check_models)
            except Exception:
                self.is_healthy = False
            if isinstance(error, ModelError):
                raise
            raise ModelError(f"The models failed ({first_line(error)}).") from error
        self.is_healthy = True
