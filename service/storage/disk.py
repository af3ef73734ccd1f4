"""A repository on a local disk, or a network mount."""

import contextlib
import fcntl
import os
import re
import signal
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any

from model_store.archives import is_hidden
from model_store.errors import ModelError, NotFoundError
from model_store.listing import MAX_DEPTH, stem_of
from model_store.source import Source
from model_store.store import Repository
from service.errors import ForbiddenError, UnavailableError
from service.storage.base import Storage

# What rsync, browsers and cloud clients call a file until they have finished it.
_UNFINISHED = re.compile(r".*\.(part|partial|tmp|crdownload|download|filepart|_COPYING_)|\..+\.\w+\.[A-Za-z0-9]{6}")


class DiskStorage(Storage):
    settle_s = 1.0

    def __init__(self, repository: Repository) -> None:
        self.repository = repository
        self.title = "the embedded examples" if repository.embedded else str(repository.path)
        self.folder = repository.path if repository.path.is_dir() and not repository.embedded else None

    def scan(self) -> dict[str, list[int]]:
        # It would otherwise look empty, and every model would be unloaded.
        if not os.access(self.repository.path, os.R_OK):
            raise UnavailableError(f"the repository {self.title} has gone, or may not be read")
        return {name: list(versions) for name, versions in self.repository.scan().items()}

    def versions(self, name: str) -> list[int]:
        return list(self.repository.versions(name))

    def open(self, name: str, version: int, **overrides: Any) -> Source:
        return self.repository.open(name, version, **overrides)

    def stamp(self, name: str) -> Hashable:
        stamps = []
        for path in self._files(name):
            with contextlib.suppress(OSError):
                status = path.stat()
                stamps.append((str(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        return hash(frozenset(stamps))

    def is_being_written(self, name: str) -> bool:
        return any(_UNFINISHED.fullmatch(path.name) or _has_writer(path) for path in self._files(name))

    def upload_folder(self, name: str) -> Path:
        repository = self.repository
        if repository.embedded:
            raise ForbiddenError("the embedded examples take no uploads; serve a folder: emeritus serve FOLDER")
        if not repository.single:
            return repository.path / name
        if repository.path.is_dir() and name == repository.path.name and self.versions(name):
            return repository.path
        raise ForbiddenError(f"this server has one model, not a folder of models, so {name!r} cannot be uploaded")

    def within(self, path: Path) -> tuple[Storage, str]:
        root = self.repository.path
        if not Path(os.path.realpath(root / path)).is_relative_to(root.resolve()):
            raise ForbiddenError(f"{path} is outside the repository")
        if not os.path.exists(root / path):  # noqa: PTH110 (Path's raises on a name that is too long)
            raise NotFoundError(f"{path} is not in the repository")
        storage = DiskStorage(Repository(root / path))
        names = list(storage.scan())
        if len(names) != 1:
            raise ModelError(f"{path} holds {len(names)} models, expected one")
        return storage, names[0]

    async def listen(self, changed: Callable[[], None]) -> None:
        import watchfiles

        path = self.repository.path
        folder = path if path.is_dir() else path.parent
        async for _ in watchfiles.awatch(
            folder, watch_filter=None, recursive=folder == path, ignore_permission_denied=True
        ):
            changed()

    def _files(self, name: str) -> Iterator[Path]:
        root = self.repository.path
        if self.repository.single and root.is_dir():
            yield from _walk(root)
            return
        yield from _walk(root / name)
        folder = root if root.is_dir() else root.parent
        loose = [path for path in _walk(folder, depth=0) if not is_hidden(path.name)]
        if any(stem_of(path.name) == name for path in loose):
            # Labels and weights beside a loose model need not share its name.
            yield from loose


def _walk(folder: Path, depth: int = MAX_DEPTH + 1) -> Iterator[Path]:
    with contextlib.suppress(OSError):
        for entry in list(os.scandir(folder)):
            if not entry.is_dir():
                yield Path(entry)
            elif depth and not is_hidden(entry.name):
                yield from _walk(Path(entry), depth - 1)


def _has_writer(path: Path) -> bool:
    """Linux refuses a read lease on a file that is open for writing. Only the file's owner may ask."""
    if not hasattr(fcntl, "F_SETLEASE"):
        return False
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        # A writer that arrived just now would otherwise send us SIGIO, which kills.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    finally:
        os.close(descriptor)
    return False
