"""Lua values as Python ones. Nil is None, tensors and storages are arrays, and these are the rest."""

from dataclasses import dataclass
from typing import Any


class Table(dict[Any, Any]):
    """A Lua table. Lists are keyed from 1, and a nil field is absent."""

    # Tables are keys of other tables, by identity.
    __hash__ = object.__hash__  # type: ignore[assignment]

    def elements(self) -> list[Any]:
        """The values at 1, 2, ... up to the first gap, as `ipairs` gives them."""
        values: list[Any] = []
        while len(values) + 1 in self:
            values.append(self[len(values) + 1])
        return values

    def __repr__(self) -> str:
        # Never the values: they can nest thousands deep.
        keys = [
            repr(key) if isinstance(key, str | int | float) else "..." for key, _ in zip(self, range(12), strict=False)
        ]
        return f"<{type_name(self)} with {len(self)} fields: {', '.join(keys)}{', ...' * (len(self) > len(keys))}>"


class Instance(Table):
    """An object of a Torch7 class, such as `nn.Linear`, with its fields as items."""

    def __init__(self, type: str, version: int) -> None:
        self.type = type
        self.version = version


@dataclass(eq=False, repr=False)
class Function:
    """A Lua function. It is never run."""

    bytecode: bytes
    upvalues: Any = None

    def __repr__(self) -> str:
        return f"<function of {len(self.bytecode)} bytes>"


@dataclass(frozen=True)
class Key:
    """A table key that a dict would confuse with another or refuse: a boolean, or a tensor."""

    value: Any

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Key) and other.value is self.value


def type_name(value: object) -> str:
    """What a Lua programmer would call a value."""
    if isinstance(value, Instance):
        return value.type
    names = {
        "NoneType": "nil",
        "bool": "boolean",
        "int": "number",
        "float": "number",
        "str": "string",
        "ndarray": "tensor",
    }
    return names.get(type(value).__name__, type(value).__name__.lower())
