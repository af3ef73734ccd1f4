"""An operator as a lowering sees it. MXNet saves every attribute as text; these getters give it a type."""

import re
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import numpy as np

from model_store.errors import FormatError, UnsupportedError
from model_store.formats.mxnet.symbol import Node

T = TypeVar("T")

_REQUIRED: Any = object()
_UNSET = ("", "None", "()", "[]")
_FLAGS = {"true": True, "1": True, "false": False, "0": False}
_DTYPES = ("float32", "float64", "float16", "uint8", "int8", "int32", "int64", "bool")

# Settings for training, memory and tuning, and counts that the inputs state again.
_HARMLESS = re.compile(
    r"__.*__|cudnn_.*|.*(ctx_group|lr_mult|wd_mult|force_mirroring|mirror_stage|profiler_scope)"
    r"|workspace|ctx|num_args|momentum|use_global_stats|(min|max)_calib_range|sparse_grad|forward_stype"
)


class Layer:
    """An attribute that is absent, `None` or empty gives `default`. Without one, it is required."""

    def __init__(self, node: Node) -> None:
        self.name, self.type = node.name, node.op
        self.attrs = node.attrs
        self.subgraphs = node.subgraphs
        self._read: set[str] = set()

    def has(self, key: str) -> bool:
        self._read.add(key)
        return self.attrs.get(key, "").strip() not in _UNSET

    def ignore(self, *keys: str) -> None:
        """State that these cannot change the result."""
        self._read.update(keys)

    def flag(self, key: str, default: bool = _REQUIRED) -> bool:
        return self._get(key, default, lambda text: _FLAGS[text.lower()], "True or False")

    def integer(self, key: str, default: int = _REQUIRED) -> int:
        return self._get(key, default, _integer, "a whole number")

    def number(self, key: str, default: float = _REQUIRED) -> float:
        return self._get(key, default, float, "a number")

    def integers(self, key: str, default: tuple[int, ...] = _REQUIRED) -> tuple[int, ...]:
        return self._get(key, default, lambda text: tuple(map(_integer, _items(text))), "whole numbers")

    def numbers(self, key: str, default: tuple[float, ...] = _REQUIRED) -> tuple[float, ...]:
        return self._get(key, default, lambda text: tuple(map(float, _items(text))), "numbers")

    def bounds(self, key: str) -> tuple[int | None, ...]:
        """Whole numbers, any of which may be None."""

        def parse(text: str) -> tuple[int | None, ...]:
            return tuple(None if item == "None" else _integer(item) for item in _items(text))

        return self._get(key, (), parse, "whole numbers or None")

    def text(self, key: str, default: str = _REQUIRED, *, allowed: Collection[str] | None = None) -> str:
        text = self._get(key, default, str, "text")
        if allowed is not None and text not in allowed:
            raise UnsupportedError(f"{key} is {text[:40]!r}, expected one of {', '.join(allowed)}")
        return text

    def dtype(self, key: str = "dtype", default: str = "float32") -> np.dtype[Any]:
        return np.dtype(self.text(key, default, allowed=_DTYPES))

    def per_axis(self, key: str, count: int, default: int) -> tuple[int, ...]:
        """One whole number for each of `count` spatial axes."""
        numbers = self.integers(key, (default,) * count)
        if len(numbers) != count or min(numbers) < min(default, 1):
            raise FormatError(f"{key} is {list(numbers)}, expected {count} numbers of at least {min(default, 1)}")
        return numbers

    def refuse_unread(self) -> None:
        """Forks of MXNet add attributes that change the result. An operator that has none takes any, as in MXNet."""
        if self._read:
            for key in self.attrs.keys() - self._read:
                if not _HARMLESS.fullmatch(key):
                    raise UnsupportedError(f"attribute {key[:40]!r} is not one that MXNet 1.9 gives this operator")

    def _get(self, key: str, default: T, parse: Callable[[str], T], expected: str) -> T:
        if not self.has(key):
            if default is _REQUIRED:
                raise FormatError(f"attribute {key!r} is missing")
            return default
        try:
            return parse(self.attrs[key].strip())
        except (KeyError, ValueError):
            raise FormatError(f"{key} is {self.attrs[key][:40]!r}, expected {expected}") from None


def _items(text: str) -> list[str]:
    return re.findall(r"[^\s,()\[\]]+", text)


def _integer(text: str) -> int:
    number = int(text.removesuffix("L"))  # Python 2's longs
    if not -(1 << 63) <= number < 1 << 63:
        raise ValueError(text)
    return number
