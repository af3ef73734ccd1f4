"""Forwards on threads of this process, which share their sessions."""

import asyncio
import contextlib
import queue
import threading
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from model_store.program import Program
from model_store.tensors import Array
from service.pool.base import Forward, Pool, least_busy
from service.pool.runner import Runner

HOP_SECONDS = 150e-6
"""About what it costs a busy event loop to hand work to a thread and take it back."""


class _Job(NamedTuple):
    program: Program
    arrays: Mapping[str, Array]
    device: str
    answer: "asyncio.Future[Forward]"


class ThreadPool(Pool):
    def __init__(self, workers: int, devices: list[str]) -> None:
        self.workers = workers
        self.devices = devices
        self._runner = Runner()
        # Not an executor, whose two futures and their locks would double the cost of the hop.
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._running: Counter[str] = Counter()

    async def start(self) -> None:
        for index in range(self.workers):
            threading.Thread(target=self._work, name=f"forward-{index}", daemon=True).start()

    def run_inline(self, program: Program, arrays: Mapping[str, Array], device: str) -> Forward | None:
        return self._runner.run_if_under(HOP_SECONDS, program, arrays) if device == "cpu" else None

    async def run(self, program: Program, arrays: Mapping[str, Array], device: str) -> Forward:
        forward = self.run_inline(program, arrays, device)
        if forward is not None:
            return forward
        device = least_busy(device, self._running)
        answer: asyncio.Future[Forward] = asyncio.get_running_loop().create_future()
        self._running[device] += 1
        self._jobs.put(_Job(program, arrays, device, answer))
        try:
            return await answer
        finally:
            self._running[device] -= 1
            del answer  # A failure's traceback holds this frame; the cycle would keep the program alive.

    async def close(self) -> None:
        for _ in range(self.workers):
            self._jobs.put(None)

    def _work(self) -> None:
        while job := self._jobs.get():
            if not job.answer.cancelled():
                self._forward(job)
            del job  # An idle worker must not keep a program alive.

    def _forward(self, job: _Job) -> None:
        outcome: Forward | Exception
        try:
            outcome = self._runner.run(job.program, job.arrays, job.device, self._running[job.device] - 1)
        except Exception as error:
            outcome = _without_frames(error)
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            job.answer.get_loop().call_soon_threadsafe(_settle, job.answer, outcome)


def _without_frames(error: Exception) -> Exception:
    error.__context__ = None
    return error.with_traceback(None)


def _settle(answer: "asyncio.Future[Forward]", outcome: Forward | Exception) -> None:
    if answer.cancelled():
        return
    if isinstance(outcome, Exception):
        answer.set_exception(outcome)
    else:
        answer.set_result(outcome)
