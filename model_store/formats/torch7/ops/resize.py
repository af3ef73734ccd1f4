"""Upsampling."""

import numpy as np

from model_store.formats.torch7.layer import Layer
from model_store.formats.torch7.ops.rules import sample_or_batch
from model_store.formats.torch7.run import lowers
from model_store.graph.builder import Builder, Value


def _resize(b: Builder, layer: Layer, batch: Value, *, linear: bool) -> Value:
    axes = b.rank(batch) - 2
    if linear:
        how = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    else:
        how = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    if "scale_factor" in layer:
        scales = np.array([1, 1] + [layer.integer("scale_factor", least=1)] * axes, np.float32)
        return b.op("Resize", batch, None, scales, **how)
    sizes = [layer.integer(name, least=1) for name in ("odepth", "oheight", "owidth")[-axes:]]
    return b.op("Resize", batch, None, None, sizes, axes=range(2, 2 + axes), **how)


@lowers("nn.SpatialUpSamplingNearest", "nn.SpatialUpSamplingBilinear")
def spatial_upsampling(b: Builder, layer: Layer, x: Value) -> Value:
    return sample_or_batch(b, x, 4, lambda batch: _resize(b, layer, batch, linear="Bilinear" in layer.type))


@lowers("nn.UpSampling")
def upsampling(b: Builder, layer: Layer, x: Value) -> Value:
    b.rank(x, allowed=(4, 5))
    return _resize(b, layer, x, linear=layer.text("mode", "nearest") != "nearest")


@lowers("nn.PixelShuffle")
def pixel_shuffle(b: Builder, layer: Layer, x: Value) -> Value:
    factor = layer.integer("upscaleFactor", least=1)

    def compute(batch: Value) -> Value:
        rows, channels, height, width = b.dims(batch)
        planes = int(channels) // factor**2
        blocks = b.reshape(batch, [rows, planes, factor, factor, height, width])
        return b.reshape(b.transpose(blocks, [0, 1, 4, 2, 5, 3]), [rows, planes, height * factor, width * factor])

    return sample_or_batch(b, x, 4, compute)
