"""The time that forwards take."""

import time
from collections.abc import Mapping, Sequence

from model_store.model import Model
from model_store.tensors import Array

_WARM_UPS = 2
_MIN_ROUNDS = 5


def time_forwards(models: Sequence[Model], inputs: Mapping[str, Array], seconds: float) -> list[list[float]]:
    """Each model's times, in seconds. They take turns, so that a busy machine slows them alike."""
    for model in [*models] * _WARM_UPS:
        model.predict(inputs)
    times: list[list[float]] = [[] for _ in models]
    deadline = time.perf_counter() + seconds
    while len(times[0]) < _MIN_ROUNDS or time.perf_counter() < deadline:
        for model, taken in zip(models, times, strict=True):
            start = time.perf_counter()
            model.predict(inputs)
            taken.append(time.perf_counter() - start)
    return times
