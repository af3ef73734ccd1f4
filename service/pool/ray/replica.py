"""What runs on the cluster. It needs no disk: programs come through Ray's object store."""

import asyncio
import threading
import time
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import ray
from ray import serve

from model_store.errors import EmeritusError
from model_store.program import Program
from model_store.runtime import Session
from model_store.tensors import Array
from service.pool.base import Forward
from service.pool.memory import release_memory_soon


@dataclass
class _Slot:
    """One multiplexed model. Serve's loader is told only an id, so the first forward opens the session."""

    sessions: dict[str, Session] = field(default_factory=dict)
    opening: threading.Lock = field(default_factory=threading.Lock)


class Replica:
    def __init__(self, plan: Mapping[str, Any]) -> None:
        self._plan = plan
        self._slots: weakref.WeakValueDictionary[str, _Slot] = weakref.WeakValueDictionary()

        async def new_slot(key: str) -> _Slot:
            slot = self._slots[key] = _Slot()
            return slot

        self._slot = serve.multiplexed(new_slot, max_num_models_per_replica=plan["models"])

    async def plan(self) -> Mapping[str, Any]:
        return self._plan

    async def run(self, stored: list[Any], arrays: Mapping[str, Array], device: str) -> Forward | EmeritusError:
        """`stored` holds the program's reference; outside a list, Ray would fetch it for every call."""
        slot = await self._slot(serve.get_multiplexed_model_id())
        try:
            return await asyncio.to_thread(self._forward, slot, stored[0], arrays, device)
        except EmeritusError as error:
            return error.with_traceback(None)  # Raised, it would be wrapped and logged as our fault.

    def _forward(self, slot: _Slot, stored: Any, arrays: Mapping[str, Array], device: str) -> Forward:
        with slot.opening:
            session = slot.sessions.get(device)
            if session is None:
                program = Program.from_buffer(memoryview(ray.get(stored)))
                session = slot.sessions[device] = Session(program, device, max(1, int(self._plan["cpus"])))
                weakref.finalize(session, release_memory_soon).atexit = False
        started = time.perf_counter()
        return Forward(session.run(arrays), time.perf_counter() - started)

    async def drop(self, key: str) -> None:
        """If another front end still serves this program, its next forward opens it again."""
        if slot := self._slots.get(key):
            slot.sessions.clear()
