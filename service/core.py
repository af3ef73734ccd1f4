"""The one door behind every transport. All of it runs on the event loop."""

import asyncio
import logging
import tempfile
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import Any

from model_store.errors import EmeritusError
from model_store.tensors import Shape
from service.catalogue import Catalogue
from service.config import Settings
from service.errors import UnavailableError
from service.metrics import Metrics
from service.pool import Pool
from service.request import Answer, Request
from service.served import ServedModel
from service.uploads import Uploads

log = logging.getLogger(__name__)

STOPPING = "the server is stopping"


class Core:
    """A `version` is the caller's own text or number; None or "" means the default."""

    def __init__(self, settings: Settings, pool: Pool) -> None:
        self.settings = settings
        self.draining = False
        self.metrics = Metrics()
        self.catalogue = Catalogue(settings, pool, self.metrics)
        self._uploads = Uploads(self.catalogue)

    async def resolve(self, name: str, version: int | str | None = None) -> ServedModel:
        """The version that takes a request, loaded now if need be. It answers even if it is then unloaded."""
        if self.draining:
            raise UnavailableError(STOPPING)
        return await self.catalogue.resolve(name, version)

    def check_room(self, served: ServedModel, nbytes: int = 0) -> None:
        """Raise `QueueFullError` if `infer` would, so that a refused request's body need not be decoded."""
        served.check_room(nbytes)

    def infer(self, served: ServedModel, request: Request) -> asyncio.Future[Answer]:
        """Queue a request, or raise at once. Steps of a sequence run in the order of these calls.

        Cancel the future, or the task that awaits it, to abandon the request.
        """
        return served.submit(request)

    async def output_shapes(self, served: ServedModel, shapes: Mapping[str, Sequence[int]]) -> dict[str, Shape]:
        return await asyncio.to_thread(served.model.output_shapes, shapes)

    def record(
        self, name: str, protocol: str, status: str, started: float, request_id: str, error: BaseException | None = None
    ) -> None:
        """Count and log an inference request. `status` is the protocol's own; `started` is from `time.monotonic`."""
        self.metrics.of(name).count_request(protocol, status, time.monotonic() - started)

    def readiness(self) -> dict[str, str]:
        """Why the server is not ready, by model, or under "server". Empty when it is."""
        return {"server": STOPPING} if self.draining else self.catalogue.obstacles()

    async def model_ready(self, name: str, version: int | str | None = None) -> bool:
        """Whether a request would be answered. Raises `NotFoundError` for an unknown model or version."""
        return await self.catalogue.can_answer(name, version) and not self.draining

    async def listing(self) -> list[dict[str, Any]]:
        """`name`, `state`, `error`, `format`, the default `version`, and `versions` (numbers) of every model."""
        return await self.catalogue.listing()

    async def index(self) -> list[dict[str, Any]]:
        """`name`, `version`, `state` and `error` of every version of every model."""
        return await self.catalogue.index()

    async def describe(self, name: str, version: int | str | None = None) -> dict[str, Any]:
        """A model's line of the listing and, if it is loaded, its device, inputs and outputs. Loads nothing."""
        return await self.catalogue.describe(name, version)

    async def statistics(self, name: str | None = None, version: int | str | None = None) -> list[dict[str, Any]]:
        """Triton's `model_stats`, for every loaded version that matches."""
        return [served.statistics() for served in await self.catalogue.loaded(name, version)]

    async def load(self, name: str, path: Path | None = None) -> None:
        """Load or reload every version. With `path`, which lies inside the repository, serve that under `name`."""
        await self.catalogue.load(name, path)

    async def unload(self, name: str) -> None:
        await self.catalogue.unload(name)

    def staging(self, name: str) -> AbstractAsyncContextManager[Path]:
        """An empty folder to write an upload into, removed afterwards. Refuses a name that cannot be a model's."""
        return self._uploads.staging(name)

    async def upload(self, name: str, staged: Path) -> ServedModel:
        """Make the files in a `staging` folder the model's next version, provided that they load."""
        return await self._uploads.commit(name, staged)

    @asynccontextmanager
    async def exported(self, served: ServedModel) -> AsyncIterator[Path]:
        """The model as an ONNX file, removed afterwards."""
        with tempfile.TemporaryDirectory(prefix="emeritus-") as folder:
            path = Path(folder, "model.onnx")
            await asyncio.to_thread(served.model.export, path)
            yield path
