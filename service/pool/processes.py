"""Forwards in supervised child processes, so that a crash costs one forward and not the server."""

import asyncio
import contextlib
import logging
import os
import pickle
import socket
import subprocess
import threading
import time
import weakref
from collections.abc import Mapping
from typing import IO, Any

from model_store import children
from model_store.program import Program
from model_store.tensors import Array
from service.pool.base import Forward, WorkerLost
from service.pool.runner import Runner
from service.pool.threads import QueuedPool

logger = logging.getLogger(__name__)

_RESTART_SECONDS = 1.0


class ProcessPool(QueuedPool):
    def __init__(self, workers: int, devices: list[str]) -> None:
        super().__init__(workers, devices)
        self._supervisors = [_Supervisor() for _ in range(workers)]

    async def start(self) -> None:
        await asyncio.gather(*(asyncio.to_thread(supervisor.living_child) for supervisor in self._supervisors))
        for supervisor in self._supervisors:
            self._start_worker(supervisor.run, supervisor.tend)

    async def close(self) -> None:
        await super().close()
        for supervisor in self._supervisors:
            supervisor.close()


class _Supervisor:
    """Keeps one child alive. Only its worker's thread calls it, but for `close`."""

    def __init__(self) -> None:
        self._child: _Child | None = None
        self._closed = False
        self._starting = threading.Lock()

    def living_child(self) -> "_Child":
        if self._child is not None and self._child.process.poll() is None:
            return self._child
        with self._starting:
            if self._closed:
                raise WorkerLost("the server is stopping")
            if self._child is not None:
                logger.warning("worker %d ended with %s; starting another", self._child.process.pid, self._child.stop())
                self._child = None
            try:
                self._child = _Child()
            except OSError as error:
                raise WorkerLost(f"a worker process cannot be started: {error.strerror}") from None
        self._child.receive()
        return self._child

    def run(self, program: Program, arrays: Mapping[str, Array], device: str, others: int) -> Forward:
        return self.living_child().run(program, arrays, device, others)

    def tend(self) -> None:
        try:
            child = self.living_child()
        except WorkerLost as error:
            if not self._closed:
                logger.error("%s", error)
                time.sleep(_RESTART_SECONDS)
        else:
            with contextlib.suppress(WorkerLost):
                child.drop_garbage()

    def close(self) -> None:
        with self._starting:
            self._closed = True
            if self._child is not None:
                self._child.stop()


class _Child:
    """Messages are pickles, between two of our own processes. Programs travel as open files, and are mapped."""

    def __init__(self) -> None:
        self._messages, messages = socket.socketpair()
        self._files, files = socket.socketpair()
        with messages, files:
            self.process: subprocess.Popen[bytes] = children.start(__name__, [messages.fileno(), files.fileno()])
        self._answers = self._messages.makefile("rb")
        self._known: weakref.WeakSet[Program] = weakref.WeakSet()
        self._held = 0

    def run(self, program: Program, arrays: Mapping[str, Array], device: str, others: int) -> Forward:
        if program not in self._known:
            self._send("open", id(program), descriptor=program.descriptor)
            self._known.add(program)
            self._held += 1
        self._send("run", id(program), arrays, device, others)
        outcome: Forward | Exception = self.receive()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def drop_garbage(self) -> None:
        if len(self._known) < self._held:
            alive = [id(program) for program in self._known]
            self._held = len(alive)
            self._send("keep", alive)

    def _send(self, *message: Any, descriptor: int | None = None) -> None:
        try:
            if descriptor is not None:
                socket.send_fds(self._files, [b"."], [descriptor])
            _write(self._messages, message)
        except OSError:
            raise self._lost() from None

    def receive(self) -> Any:
        try:
            return _read(self._answers)
        except (OSError, EOFError, ValueError):
            raise self._lost() from None

    def _lost(self) -> WorkerLost:
        return WorkerLost(f"worker {self.process.pid} ended with {self.stop()}")

    def stop(self) -> str:
        ending = children.stop(self.process)
        for stream in (self._answers, self._messages, self._files):
            stream.close()
        return ending


def _write(connection: socket.socket, message: object) -> None:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    connection.sendall(len(data).to_bytes(8) + data)


def _read(stream: IO[bytes]) -> Any:
    size = int.from_bytes(stream.read(8))
    data = stream.read(size)
    if not size or len(data) < size:
        raise EOFError
    return pickle.loads(data)


def main(messages: int, files: int) -> None:
    """The child's side."""
    parent, descriptors = socket.socket(fileno=messages), socket.socket(fileno=files)
    orders = parent.makefile("rb")
    runner = Runner()
    programs: dict[int, Program] = {}
    with contextlib.suppress(EOFError, ConnectionError):
        _write(parent, "ready")
        while True:
            match _read(orders):
                case "open", token:
                    [descriptor] = socket.recv_fds(descriptors, 1, 1)[1]
                    programs[token] = Program.map(descriptor)
                    os.close(descriptor)
                case "keep", tokens:
                    programs = {token: programs[token] for token in tokens}
                case "run", token, arrays, device, others:
                    try:
                        _write(parent, runner.run(programs[token], arrays, device, others))
                    except Exception as error:
                        _write(parent, error)
