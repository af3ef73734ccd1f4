"""Failures of serving, beside those of `model_store.errors`. Each transport turns the types into its own codes."""

import errno

from model_store.errors import DeviceError, EmeritusError, InputError, ModelError

_PASSING = {errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC, errno.EDQUOT, errno.EAGAIN, errno.EIO, errno.ESTALE}


class QueueFullError(EmeritusError):
    """There is no room for the request now. The caller may try again soon."""


class UnavailableError(EmeritusError):
    """The model is not loaded, the server is stopping, or something that it needs is out of reach."""


class DeadlineError(EmeritusError):
    """The request's deadline passed before it was answered."""


class AbandonedError(EmeritusError):
    """The caller went away, so the request was not run."""


class UnauthenticatedError(EmeritusError):
    """The request has no key, or a wrong one."""


class ForbiddenError(EmeritusError):
    """The caller may not do this."""


class StorageError(EmeritusError):
    """The server could not write a file, as on a full disk."""


class StartError(EmeritusError):
    """The server cannot start as it was asked to."""


def load_failure(error: Exception) -> EmeritusError:
    """What to tell of a failed load. `UnavailableError` means that the same files may well load next time."""
    kind, text = type(error), encodable(str(error))
    if not issubclass(kind, EmeritusError):
        kind, text = ModelError, f"loading failed with {kind.__name__}: {text}"
    cause = error if isinstance(error, OSError) else error.__context__
    if isinstance(error, MemoryError | DeviceError) or (isinstance(cause, OSError) and cause.errno in _PASSING):
        return UnavailableError(text)
    return ModelError(text) if issubclass(kind, InputError) else kind(text)


def encodable(text: str) -> str:
    """A file's name need not be UTF-8, as every reply must be."""
    return text.encode(errors="backslashreplace").decode()
