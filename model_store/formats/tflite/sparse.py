"""Pruned weights, which TFLite stores as nested compressed rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from model_store.errors import FormatError, LimitError
from model_store.tensors import Array, Shape

MAX_EXPANSION = 1000
ALWAYS_ALLOWED_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class Level:
    """One axis in the order of storage: dense, or with the positions that each parent holds."""

    size: int
    segments: Array | None = None
    indices: Array | None = None


@dataclass(frozen=True)
class Sparsity:
    order: tuple[int, ...]
    """The axis of each level. Those past the tensor's rank lie inside a block."""
    blocked_axes: tuple[int, ...]
    levels: Sequence[Level]

    def densify(self, values: Array, shape: Shape, name: str) -> Array:
        if math.prod(shape) > max(ALWAYS_ALLOWED_ELEMENTS, MAX_EXPANSION * values.size):
            raise LimitError(f"tensor {name!r} expands {values.size} values over {MAX_EXPANSION}-fold to {list(shape)}")
        try:
            dense = np.zeros(shape, values.dtype)
            dense[self._positions(shape)] = values
        except (IndexError, KeyError, ValueError):
            raise FormatError(f"tensor {name!r}: its sparse indices do not fit the shape {list(shape)}") from None
        return dense

    def _positions(self, shape: Shape) -> tuple[Array, ...]:
        along: dict[int, Array] = {}
        count = 1
        for axis, level in zip(self.order, self.levels, strict=True):
            if level.segments is None or level.indices is None:
                if not 0 < count * level.size <= math.prod(shape):
                    raise ValueError
                children, here = np.full(count, level.size), np.tile(np.arange(level.size), count)
            else:
                children, here = np.diff(level.segments.astype(np.int64)), level.indices.astype(np.int64)
                if children.sum() != here.size:
                    raise ValueError
            along = {earlier: np.repeat(positions, children) for earlier, positions in along.items()} | {axis: here}
            count = here.size
        for inner, axis in enumerate(self.blocked_axes, start=len(shape)):
            along[axis] = along[axis] * self.levels[self.order.index(inner)].size + along[inner]
        return tuple(along[axis] for axis in range(len(shape)))
