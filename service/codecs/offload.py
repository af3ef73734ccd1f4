"""Threads for decoding and encoding that would hold up the event loop."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar

from service.errors import QueueFullError

INLINE_BYTES = 64 << 10
"""Text up to this size is dealt with in less time than a forward usually takes."""
MAX_WAITING = 1024
MAX_WAITING_BYTES = 256 << 20

P = ParamSpec("P")
T = TypeVar("T")


class _Offload:
    def __init__(self) -> None:
        # Not the loop's own executor: a flood of pictures must not hold up loading and lowering.
        self._threads = ThreadPoolExecutor(min(os.cpu_count() or 1, 8), "codec")
        self._waiting = 0
        self._waiting_bytes = 0

    async def decode(self, nbytes: int, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Bodies that wait here are in no model's queue yet, so they have a bound of their own."""
        if self._waiting >= MAX_WAITING or (self._waiting and self._waiting_bytes + nbytes > MAX_WAITING_BYTES):
            raise QueueFullError("too many requests are waiting to be decoded; try again shortly")
        self._waiting += 1
        self._waiting_bytes += nbytes
        try:
            return await self.encode(work, *args, **kwargs)
        finally:
            self._waiting -= 1
            self._waiting_bytes -= nbytes

    async def encode(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.wrap_future(self._threads.submit(work, *args, **kwargs))


offload = _Offload()
