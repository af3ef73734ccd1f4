"""Hidden folders for work in progress. Each is locked while its process lives, so a killed one's can be told."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

PREFIX = ".emeritus-partial-"


@contextlib.contextmanager
def folder_in(parent: Path) -> Iterator[Path]:
    with (
        tempfile.TemporaryDirectory(prefix=PREFIX, dir=parent, ignore_cleanup_errors=True) as name,
        _opened(Path(name)) as descriptor,
    ):
        # Some network file systems lock no folders, and then `sweep` cannot either.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield Path(name)


def sweep(parent: Path) -> None:
    """Delete what killed processes left."""
    for folder in parent.glob(f"{PREFIX}*"):
        with contextlib.suppress(OSError), _opened(folder) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)


def flush(*paths: Path) -> None:
    """Make files and folders outlast a power cut."""
    for path in paths:
        with _opened(path) as descriptor:
            os.fsync(descriptor)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
