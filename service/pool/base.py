"""The seam between the core and whatever runs forwards."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from model_store.errors import EmeritusError
from model_store.program import Program
from model_store.tensors import Array


class Forward(NamedTuple):
    outputs: dict[str, Array]
    seconds: float
    """As the worker measured it, without the hop or the opening of a session."""


class WorkerLost(EmeritusError):
    """The worker died during a forward. Running it again is safe."""


class Pool(ABC):
    """Runs programs. It knows nothing of formats, versions or sequences.

    A worker opens a program when it first meets it, and drops it once the caller's `Program` is garbage.
    """

    workers: int
    """How many forwards can run at once. Further calls wait."""

    devices: list[str]
    """Where models run unless they name a device of their own."""

    @abstractmethod
    async def start(self) -> None: ...

    @abstractmethod
    async def run(self, program: Program, arrays: Mapping[str, Array], device: str) -> Forward:
        """One forward, on the least busy of the devices that `device` joins by commas.

        Raises what `Session.run` does, or `WorkerLost`.
        """

    def run_inline(self, program: Program, arrays: Mapping[str, Array], device: str) -> Forward | None:
        """The forward, here and now, if it is known to cost less than a hop to a worker. Otherwise None."""
        return None

    @abstractmethod
    async def close(self) -> None:
        """Stop the workers. Forwards that are still running may be lost."""


def least_busy(device: str, running: Counter[str]) -> str:
    return min(device.split(","), key=running.__getitem__) if "," in device else device
