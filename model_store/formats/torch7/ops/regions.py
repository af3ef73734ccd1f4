"""inn's pooling over regions of interest, as Fast R-CNN uses it."""

import numpy as np

from model_store.formats.torch7.layer import Layer
from model_store.formats.torch7.memory import select
from model_store.formats.torch7.ops.rules import indices, per_axis
from model_store.formats.torch7.run import lowers
from model_store.graph.builder import Builder, Value
from model_store.graph.windows import LOWEST


def _round(b: Builder, x: Value) -> Value:
    """Halves go away from zero, as in C."""
    return b.op("Mul", b.op("Sign", x), b.op("Floor", b.op("Add", b.op("Abs", x), 0.5)))


@lowers("inn.ROIPooling")
def roi_pooling(b: Builder, layer: Layer, x: Value, regions: Value) -> Value:
    """A region is (picture, left, top, right, bottom), all counted from 1."""
    b.rank(x, allowed=(4,))
    b.rank(regions, allowed=(2,))
    b.expect_size(regions, 1, 5, "numbers for a region")
    second_version = layer.flag("v2")
    pictures = indices(b, select(b, regions, 1, 0), 1, b.dim(x, 0))
    corners = _round(b, b.op("Mul", b.op("Sub", b.narrow(regions, 1, 1, 4), 1.0), layer.number("spatial_scale", 1)))

    def members(box: Value, axis: int, bins: int) -> Value:
        """Bins x positions: whether each position on an axis lies in each bin."""
        start, end = b.narrow(box, 0, 3 - axis, 1), b.narrow(box, 0, 5 - axis, 1)
        extent = b.op("Max", b.op("Add", b.op("Sub", end, start), 0.0 if second_version else 1.0), 1.0)
        counted = b.cast(b.op("Range", 0, bins + 1, 1), np.float32)
        edges = b.unsqueeze(b.op("Mul", counted, b.op("Div", extent, float(bins))), 1)
        low, high = (_round(b, edges),) * 2 if second_version else (b.op("Floor", edges), b.op("Ceil", edges))
        positions = b.op("Sub", b.cast(b.op("Range", 0, b.dim(x, axis), 1), np.float32), start)
        after_low = b.op("GreaterOrEqual", positions, b.narrow(low, 0, 0, bins))
        return b.op("And", after_low, b.op("Less", positions, b.narrow(high, 0, 1, bins)))

    def pool(picture: Value, box: Value) -> list[Value]:
        y = b.op("Gather", x, picture)
        for axis, bins in enumerate(per_axis(layer, ""), 2):
            # The axis to pool comes last, and its bins take its place there.
            y = b.unsqueeze(b.move_axis(y, 1, 2), 2)
            y = b.op("ReduceMax", b.op("Where", members(box, axis, bins), y, LOWEST), [3], keepdims=0)
        return [b.op("Where", b.op("Equal", y, LOWEST), 0.0, y)]

    return b.map_rows(pool, pictures, corners)[0]
