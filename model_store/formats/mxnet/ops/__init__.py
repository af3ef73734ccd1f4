"""MXNet's operators, a file for each family. Importing this registers them."""

from model_store.formats.mxnet.ops import (  # noqa: F401
    activation,
    arithmetic,
    constants,
    conv,
    indexing,
    matrix,
    norm,
    pool,
    reduce,
    resample,
    sequence,
    shape,
    slicing,
    unary,
)
