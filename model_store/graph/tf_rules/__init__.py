"""The operators that TensorFlow and TFLite define alike, each written once under the names of both."""

from model_store.graph.tf_rules import arranging, audio, filters, formulas, indexing, reductions, resizing

__all__ = ["arranging", "audio", "filters", "formulas", "indexing", "reductions", "resizing"]
