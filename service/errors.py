"""Failures of serving, beside those of `model_store.errors`. Each transport turns the types into its own codes."""

from model_store.errors import EmeritusError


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
