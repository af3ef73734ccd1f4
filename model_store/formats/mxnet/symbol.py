"""Symbol JSON of every generation, as a list of nodes."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from model_store.errors import FormatError, LimitError

MAX_JSON_BYTES = 64 << 20
MAX_SUBGRAPH_DEPTH = 16
UNVERSIONED = 800
"""Files state their version from 0.9 on. 10901 is 1.9.1."""


class Entry(NamedTuple):
    """One output of a node."""

    node: int
    output: int


@dataclass(frozen=True)
class Node:
    op: str
    name: str
    attrs: Mapping[str, str]
    inputs: tuple[Entry, ...] = ()
    subgraphs: tuple["Symbol", ...] = ()

    @property
    def is_variable(self) -> bool:
        return self.op == "null"


@dataclass(frozen=True)
class Symbol:
    nodes: tuple[Node, ...]
    """Each comes after its inputs."""
    heads: tuple[Entry, ...]
    version: int

    def variables(self, indices: Iterable[int] | None = None) -> list[int]:
        return [i for i in (range(len(self.nodes)) if indices is None else indices) if self.nodes[i].is_variable]


def read_json(data: bytes | memoryview, name: str) -> Any:
    if len(data) > MAX_JSON_BYTES:
        raise LimitError(f"{name} has {len(data)} bytes; the limit is {MAX_JSON_BYTES}")
    try:
        return json.loads(str(data, "utf-8-sig"))
    except UnicodeDecodeError as error:
        raise FormatError(f"{name} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None
    except ValueError as error:
        raise FormatError(f"{name} is not valid JSON, and may be truncated: {error}") from None
    except RecursionError:
        raise LimitError(f"{name} is nested too deeply") from None


def read_symbol(data: bytes | memoryview, name: str = "the symbol") -> Symbol:
    document = read_json(data, name)
    match document:
        case {"attrs": {"mxnet_version": ["int", int(version)]}}:
            return _symbol(document, name, version, depth=0)
    return _symbol(document, name, UNVERSIONED, depth=0)


def _symbol(document: Any, where: str, version: int, depth: int) -> Symbol:
    if depth > MAX_SUBGRAPH_DEPTH:
        raise LimitError(f"{where}: subgraphs are nested more than {MAX_SUBGRAPH_DEPTH} deep")
    match document:
        case {"nodes": list(saved), "heads": [_, *_] as heads}:
            pass
        case _:
            raise FormatError(f'{where}: expected an object with the lists "nodes" and "heads"')
    nodes: list[Node] = []
    positions: list[int] = []  # Upgrading adds nodes, which moves those after them.
    for index, fields in enumerate(saved):
        node = _node(fields, positions, f"{where}, node {index}", version, depth)
        nodes += _upgraded(node, len(nodes), version)
        positions.append(len(nodes) - 1)
    return Symbol(tuple(nodes), _entries(heads, positions, f"{where}, heads"), version)


def _node(fields: Any, positions: list[int], where: str, version: int, depth: int) -> Node:
    match fields:
        case {"op": str(op), "name": str(name), "inputs": list(inputs)} if name.isprintable() and op.isprintable():
            pass
        case _:
            raise FormatError(f'{where}: expected "op" and "name" as printable text, and a list of "inputs"')
    # Beside "param", "attr" holds only hints for training.
    attrs: object = next((fields[key] for key in ("attrs", "param", "attr") if key in fields), {})
    subgraphs = fields.get("subgraphs", [])
    if not isinstance(attrs, dict) or not isinstance(subgraphs, list):
        raise FormatError(f"{where} ({name!r}): its attributes must be an object, and its subgraphs a list")
    return Node(
        op,
        name,
        {key: str(value) for key, value in attrs.items()},
        () if op == "null" else _entries(inputs, positions, f"{where} ({name!r})"),
        tuple(_symbol(subgraph, where, version, depth + 1) for subgraph in subgraphs),
    )


def _entries(saved: list[Any], positions: list[int], where: str) -> tuple[Entry, ...]:
    entries = []
    for entry in saved:
        match entry:
            case [int(node), int(output), *_] if 0 <= node < len(positions) and output >= 0:
                entries.append(Entry(positions[node], output))
            case _:
                raise FormatError(f"{where}: {str(entry)[:40]} does not name an output of an earlier node")
    return tuple(entries)


def _upgraded(node: Node, position: int, version: int) -> list[Node]:
    """The node as the last MXNet reads it, after any variables that it implies."""
    if node.op in ("BatchNorm", "BatchNorm_v1", "CuDNNBatchNorm") and len(node.inputs) == 3:
        statistics = [Node("null", f"{node.name}_moving_{part}", {}) for part in ("mean", "var")]
        inputs = (*node.inputs, Entry(position, 0), Entry(position + 1, 0))
        return [*statistics, Node(node.op, node.name, node.attrs, inputs)]
    if node.op in ("argmax", "argmin") and version < 905 and node.attrs.get("axis") == "-1":
        return [Node(node.op, node.name, {**node.attrs, "axis": "None"}, node.inputs)]
    return [node]
