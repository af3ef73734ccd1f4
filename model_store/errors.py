"""Every failure that the model store reports on purpose."""


class EmeritusError(Exception):
    """A failure with a message meant for the user."""


class NotFoundError(EmeritusError):
    """No such model, version or file."""


class ModelError(EmeritusError):
    """The model cannot be served."""


class FormatError(ModelError):
    """A file is damaged, incomplete or not a model."""


class UnsupportedError(ModelError):
    """The model is sound, but uses something that cannot be reproduced exactly."""


class ConfigError(ModelError):
    """`model.toml`, or the keywords that mirror it, do not fit the model."""


class InputError(EmeritusError):
    """The caller's input is not one that the model takes."""


class ShapeError(InputError):
    """A rank or a size does not fit."""


class LimitError(EmeritusError):
    """A file or a request is past a stated limit of size or nesting."""


class DeviceError(EmeritusError):
    """The device cannot be used, or ran out of memory."""
