"""What flows between modules: tensors that can alias one another, and tables of them.

Torch7 lets a module overwrite its input, and every view of that memory sees it. ONNX values never change, so a
`Tensor` stands for the memory and hands out the value that it holds at the moment.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from model_store.errors import LimitError, ShapeError
from model_store.graph.builder import Builder, Size, Value

MAX_SLICES = 10_000


@dataclass
class _View:
    base: "Tensor"
    read: Callable[[Value], Value]
    write: Callable[[Value, Value], Value]
    """The base's value, given its old one and the view's new one."""
    read_from: Value


def _unchanged(value: Value) -> Value:
    return value


class Tensor:
    def __init__(self, value: Value) -> None:
        self._value = value
        self._view: _View | None = None
        self.contiguous = True

    def _chain(self) -> list["Tensor"]:
        """This tensor, what it views, and so on down to the owner of the memory."""
        chain = [self]
        while view := chain[-1]._view:
            chain.append(view.base)
        return chain

    @property
    def value(self) -> Value:
        for tensor in reversed(self._chain()):
            if (view := tensor._view) and view.base._value is not view.read_from:
                view.read_from = view.base._value
                tensor._value = view.read(view.read_from)
        return self._value

    def view(
        self, read: Callable[[Value], Value], write: Callable[[Value, Value], Value], *, contiguous: bool = True
    ) -> "Tensor":
        source = self.value
        tensor = Tensor(read(source))
        tensor._view, tensor.contiguous = _View(self, read, write, source), self.contiguous and contiguous
        return tensor

    def alias(self) -> "Tensor":
        # An alias of an alias goes straight to the memory, or a run of in-place layers would take quadratic time.
        if self._view and self._view.read is _unchanged:
            return self._view.base.alias()
        return self.view(_unchanged, lambda _, value: value)

    def reshaped(self, b: Builder, sizes: Sequence[Size]) -> "Tensor":
        return self.view(lambda value: b.reshape(value, sizes), lambda old, new: b.reshape(new, b.dims(old)))

    def made_contiguous(self) -> "Tensor":
        return self.alias() if self.contiguous else Tensor(self.value)

    def slice(self, b: Builder, axis: int, index: Size) -> "Tensor":
        def write(old: Value, new: Value) -> Value:
            after = b.narrow(old, axis, index + 1, b.dim(old, axis) - index - 1)
            return b.op("Concat", b.narrow(old, axis, 0, index), b.unsqueeze(new, axis), after, axis=axis)

        return self.view(lambda value: select(b, value, axis, index), write, contiguous=axis == 0)

    def overwrite(self, value: Value) -> None:
        """Call it after reading `value`."""
        for tensor in self._chain():
            tensor._value = value
            if view := tensor._view:
                value = view.read_from = view.write(view.base._value, value)

    def point_at(self, other: "Tensor") -> None:
        """Become the same tensor as `other`, as a module's `output` does each time that the module runs."""
        if not self._view and not other._view:
            self._value = other._value
        elif self not in other._chain():
            vars(self).update(vars(other.alias()))


@dataclass
class Steps:
    """A table of the slices along one axis, kept whole so that their number can stay free.

    If `stacked` is a list, each element is a table, with a slice of each member.
    """

    stacked: "Data"
    axis: int

    def length(self, b: Builder) -> Size:
        return b.dim(next(leaves(self.stacked)).value, self.axis)

    def at(self, b: Builder, index: Size) -> "Data":
        return mapped(self.stacked, lambda tensor: tensor.slice(b, self.axis, index))


Data: TypeAlias = Tensor | Steps | list["Data"]


def select(b: Builder, x: Value, axis: int, index: Size) -> Value:
    if b.rank(x) == 1:
        raise ShapeError("got rank 1, whose slices are numbers; expected rank 2 or more")
    return b.squeeze(b.narrow(x, axis, index, 1), axis)


def tensor_of(data: Data) -> Tensor:
    if not isinstance(data, Tensor):
        raise ShapeError("got a table, expected a tensor")
    return data


def elements(b: Builder, data: Data, count: int | None = None) -> list[Data]:
    """A table's elements, of which there must be `count`."""
    if isinstance(data, Tensor):
        raise ShapeError("got one tensor, expected a table of them")
    if isinstance(data, Steps):
        length = int(data.length(b)) if count is None else count
        b.expect(data.length(b), length, "slices")
        if length > MAX_SLICES:
            raise LimitError(f"it takes {length} slices one by one; the limit is {MAX_SLICES}")
        return [data.at(b, index) for index in range(length)]
    if count is not None and len(data) != count:
        raise ShapeError(f"got a table of {len(data)}, expected {count} elements")
    return data


def unrolled(b: Builder, data: Data) -> Data:
    return data if isinstance(data, Tensor) else [unrolled(b, item) for item in elements(b, data)]


def leaves(data: Data) -> Iterator[Tensor]:
    """Depth first. `Steps` give their whole stacks."""
    if isinstance(data, Tensor):
        yield data
    else:
        for item in [data.stacked] if isinstance(data, Steps) else data:
            yield from leaves(item)


def mapped(data: Data, change: Callable[[Tensor], Tensor]) -> Data:
    if isinstance(data, Tensor):
        return change(data)
    if isinstance(data, Steps):
        return Steps(mapped(data.stacked, change), data.axis)
    return [mapped(item, change) for item in data]


def values_of(data: Data) -> list[Value]:
    return [tensor.value for tensor in leaves(data)]


def refilled(data: Data, values: Sequence[Value]) -> Data:
    """Tables laid out like `data`, of new tensors."""
    remaining = iter(values)
    return mapped(data, lambda _: Tensor(next(remaining)))


def copied(data: Data) -> Data:
    return refilled(data, values_of(data))


def wrapped(result: Any) -> Data:
    """What a lowering returned: a value, or nested lists of them."""
    return Tensor(result) if isinstance(result, Value) else [wrapped(item) for item in result]


@dataclass
class States:
    """What recurrent modules remember, from their last `forget` on."""

    lasting: bool
    """Whether it outlives the request."""
    first: dict[Hashable, Value] = field(default_factory=dict)
    latest: dict[Hashable, Value] = field(default_factory=dict)

    def recall(self, b: Builder, key: Hashable, sizes: Sequence[Size]) -> Value:
        if key not in self.latest:
            self.first[key] = self.latest[key] = b.state(sizes) if self.lasting else b.full(sizes)
        return self.latest[key]
