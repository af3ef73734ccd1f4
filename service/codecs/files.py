"""An input that arrives as a file: .npy, CSV, JSON or a picture."""

import re
from collections.abc import Sequence
from enum import Enum

import numpy as np

from model_store.errors import InputError, LimitError, ShapeError
from model_store.model import Model
from model_store.tensors import Array, Shape, TensorSpec
from service.codecs import csv_table, json_text, npy
from service.codecs.tensors import Buffer, cast, shaped

MAX_PICTURES = 1024
MAX_DECODED_BYTES = 1 << 30

_PICTURE = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|BM|RIFF.{4}WEBP|II\*\0|MM\0\*|P[1-6]\s", re.DOTALL)
_JSON = re.compile(rb"(?:\xef\xbb\xbf)?\s*[\[{]")


class Kind(Enum):
    JSON = "json"
    NPY = "npy"
    CSV = "csv"
    PICTURE = "picture"


def recognise(data: Buffer) -> Kind | None:
    """By content. CSV has no mark of its own."""
    if _JSON.match(data):
        return Kind.JSON
    if data[: len(npy.MAGIC)] == npy.MAGIC:
        return Kind.NPY
    return Kind.PICTURE if _PICTURE.match(data) else None


def read_file(model: Model, spec: TensorSpec, kind: Kind, data: Buffer, shape: Shape | None = None) -> Array:
    """`shape` is for a CSV, which has only rows and columns of its own. Blocks for a picture."""
    if kind is Kind.PICTURE:
        return model.encode_picture(spec.name, bytes(data))
    if kind is Kind.JSON:
        return json_text.to_array(spec.name, json_text.parse(data), spec.dtype)
    if kind is Kind.NPY:
        array = npy.read(spec.name, data)
        return array if spec.datatype is None else cast(spec.name, array, spec.dtype)
    table = cast(spec.name, csv_table.read(spec.name, data), spec.dtype)
    return csv_table.fit(table, spec) if shape is None else shaped(spec.name, table, shape)


def read_batch(
    model: Model, spec: TensorSpec, files: Sequence[tuple[Kind, Buffer]], shape: Shape | None = None
) -> Array:
    """Several files for one input, joined on axis 0."""
    if not files:
        raise InputError(f"input {spec.name!r}: got no pictures, expected at least one")
    if len(files) > MAX_PICTURES:
        raise LimitError(f"input {spec.name!r} has {len(files)} files or pictures; the limit is {MAX_PICTURES}")
    first = read_file(model, spec, *files[0], shape)
    if len(files) == 1:
        return first
    if files[0][0] is Kind.PICTURE and first.ndim == 3:
        raise ShapeError(f"input {spec.name!r} has no batch axis: got {len(files)} pictures, expected one")
    if files[0][0] is Kind.PICTURE and first.nbytes * len(files) > MAX_DECODED_BYTES:
        raise LimitError(
            f"input {spec.name!r}: {len(files)} pictures would take {first.nbytes * len(files)} bytes; "
            f"the limit is {MAX_DECODED_BYTES}"
        )
    arrays = [first]
    for kind, data in files[1:]:
        if kind is not files[0][0]:
            raise InputError(f"input {spec.name!r}: got both {files[0][0].value} and {kind.value}, expected one kind")
        arrays.append(array := read_file(model, spec, kind, data, shape))
        if not array.ndim or array.ndim != first.ndim or array.shape[1:] != first.shape[1:]:
            raise ShapeError(
                f"input {spec.name!r}: got shapes {list(first.shape)} and {list(array.shape)}, "
                "expected files that can be joined on axis 0"
            )
    return np.concatenate(arrays)
