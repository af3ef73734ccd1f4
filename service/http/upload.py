"""The files of `PUT /models/{name}`, streamed to disk."""

import asyncio
import errno
from collections.abc import Callable
from contextlib import suppress
from io import BufferedWriter
from pathlib import Path

from model_store.errors import InputError
from service.codecs.tensors import shown
from service.errors import StorageError
from service.http.exchange import Exchange
from service.http.multipart import FormReader, Part

MAX_FOLDER_DEPTH = 8
FIELD = "files"


async def receive_files(exchange: Exchange, folder: Path, limit: int) -> None:
    writer = _Writer(folder)
    reader = FormReader(exchange.header(b"content-type"), writer.begin)
    try:
        async for piece in exchange.stream(limit):
            await asyncio.to_thread(reader.feed, piece)
        reader.finish()
        if writer.file is None:
            raise InputError(f"got no files, expected a model's files in the form field {FIELD!r}")
        await asyncio.to_thread(writer.file.close)
    except OSError as error:
        raise StorageError(f"the upload could not be written: {error.strerror}") from None
    finally:
        if writer.file is not None:
            with suppress(OSError):
                writer.file.close()


class _Writer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.file: BufferedWriter | None = None

    def begin(self, part: Part) -> Callable[[bytes], int]:
        if part.name != FIELD or not part.filename:
            raise InputError(
                f"got the form field {shown(part.name)} with the file name {shown(part.filename)}, "
                f"expected named files in the field {FIELD!r}, as in curl -F {FIELD}=@net.t7"
            )
        path = self._folder.joinpath(*_steps(part.filename))
        if self.file is not None:
            self.file.close()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self.file = path.open("xb")
        except (FileExistsError, NotADirectoryError):
            raise InputError(f"the file name {shown(part.filename)} clashes with an earlier one") from None
        except OSError as error:
            if error.errno == errno.ENAMETOOLONG:
                raise InputError(f"the file name {shown(part.filename)} is too long") from None
            raise
        return self.file.write


def _steps(filename: str) -> list[str]:
    steps = filename.split("/")
    if len(steps) > MAX_FOLDER_DEPTH or "\\" in filename or not filename.isprintable() or {"", ".", ".."} & set(steps):
        raise InputError(f"got the file name {shown(filename)}, expected a plain path inside the model's folder")
    return steps
