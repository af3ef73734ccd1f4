"""Long arrays of numbers, read by simdjson with no Python object for each value.

simdjson flattens whatever it is given, so regularity is proved here. Anything doubtful is left to the plain parser,
which also words the errors.
"""

import math
from contextlib import suppress
from typing import Any

import numpy as np
import simdjson

from model_store.config import MAX_RANK
from model_store.tensors import Array
from service.codecs.tensors import Buffer

_FEWEST_VALUES = 2 * MAX_RANK  # so that a shape stays a list
_MOST_OTHER_VALUES = 4096


class _DoubtError(Exception):
    pass


def parse_bulk(text: Buffer, brackets: int) -> Any:
    """The document, or None. `brackets` is the number of "[" in the text."""
    reader = _Reader()
    try:
        document = reader.read(simdjson.Parser().parse(text), 0)
    except (_DoubtError, ValueError, TypeError, KeyError, RuntimeError):
        return None
    # An array hidden in an innermost row, as in [1, [2]], is one that the reader never met.
    return document if reader.arrays == brackets else None


class _Reader:
    def __init__(self) -> None:
        self.arrays = 0
        self._others = 0

    def read(self, node: Any, depth: int) -> Any:
        if not isinstance(node, simdjson.Array | simdjson.Object):
            return node
        if isinstance(node, simdjson.Array) and (numbers := self._numbers(node)) is not None:
            return numbers
        self._others += len(node)
        if self._others > _MOST_OTHER_VALUES or depth > MAX_RANK:
            raise _DoubtError
        if isinstance(node, simdjson.Array):
            self.arrays += 1
            return [self.read(item, depth + 1) for item in node]
        if len(set(node)) != len(node):
            raise _DoubtError
        return {key: self.read(node[key], depth + 1) for key in node}

    def _numbers(self, node: simdjson.Array) -> Array | None:
        shape: list[int] = []
        first: Any = node
        while isinstance(first, simdjson.Array) and len(first) and len(shape) < MAX_RANK:
            shape.append(len(first))
            first = first[0]
        if type(first) not in (int, float) or math.prod(shape) < _FEWEST_VALUES:
            return None
        self._check_lengths(node, shape)
        if type(first) is int:
            with suppress(TypeError):
                return np.frombuffer(node.as_buffer(of_type="i"), np.int64).reshape(shape)
        return np.frombuffer(node.as_buffer(of_type="d"), np.float64).reshape(shape)

    def _check_lengths(self, node: Any, shape: list[int]) -> None:
        if type(node) is not simdjson.Array or len(node) != shape[0]:
            raise _DoubtError
        self.arrays += 1
        if inner := shape[1:]:
            for row in node:
                self._check_lengths(row, inner)
