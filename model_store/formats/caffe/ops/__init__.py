"""The lowerings. Each takes `(b, layer, *bottoms)` and returns its top, or a list of them."""

from model_store.formats.caffe.ops import activation, arithmetic, conv, detection, norm, pool, recurrent, resize, shape

__all__ = ["activation", "arithmetic", "conv", "detection", "norm", "pool", "recurrent", "resize", "shape"]
