"""Class labels, and the best classes of an output."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from model_store.errors import ConfigError, InputError
from model_store.source import Source
from model_store.tensors import Array

USUAL_NAMES = ("synset.txt", "labels.txt")


def read_labels(source: Source) -> tuple[str, ...] | None:
    """One label on each line, used whole. Empty lines are not labels."""
    name = source.config.labels or next((name for name in source.files if name.lower() in USUAL_NAMES), None)
    if name is None:
        return None
    data = source.file(name)
    if data is None:
        raise ConfigError(f"labels: {name!r} is not among the model's files")
    try:
        text = bytes(data).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ConfigError(f"{name} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None
    return tuple(label for line in re.split(r"[\r\n]", text) if (label := line.strip()))


def best_classes(scores: Array, labels: Sequence[str], top: int, softmax: bool) -> list[list[dict[str, Any]]]:
    """A vector is one row. Equal scores keep their order."""
    rows = scores.reshape(len(scores) if scores.ndim > 1 else 1, -1).astype(np.float64)
    if labels and rows.shape[1] != len(labels):
        raise InputError(f"the model gave {rows.shape[1]} scores for each row, but has {len(labels)} labels")
    if softmax:
        with np.errstate(invalid="ignore"):
            rows = np.exp(rows - rows.max(axis=1, keepdims=True))
            rows /= rows.sum(axis=1, keepdims=True)
    return [
        [
            {"index": index, "label": labels[index] if labels else str(index), "score": float(row[index])}
            for index in best
        ]
        for row, best in zip(rows, np.argsort(-rows, axis=1, kind="stable")[:, :top].tolist(), strict=True)
    ]
