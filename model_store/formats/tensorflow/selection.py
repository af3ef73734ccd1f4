"""The part of a GraphDef that lies between its inputs and the outputs asked for."""

import difflib
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from model_store.config import ModelConfig
from model_store.errors import ConfigError, FormatError
from model_store.formats.tensorflow.reader import GraphDef, Node, parse_tensor_name
from model_store.formats.tensorflow.schedule import running_order, sources
from model_store.formats.tensorflow.switches import Port, settle_dropout, settle_switches

_NEVER_AN_OUTPUT = {"Placeholder", "PlaceholderWithDefault", "Assert", "NoOp", "Switch", "Exit", "Assign", "SaveV2"}
_OUTPUT_COUNTS = {"Split": "num_split", "SplitV": "num_split", "Unpack": "num"}


@dataclass(frozen=True)
class Selection:
    nodes: Sequence[Node]
    """In running order. Those that callers feed have no inputs."""
    fed: Mapping[str, Mapping[int, str]]
    """For each node that callers feed, in the file's order: the input's name at each of its ports."""
    outputs: Mapping[str, Port]
    notes: Sequence[str]


def select(graph: GraphDef, config: ModelConfig) -> Selection:
    nodes = {node.name: node for node in graph.nodes}
    if len(nodes) < len(graph.nodes):
        raise FormatError(f"two nodes are named {next(n.name for n in graph.nodes if nodes[n.name] is not n)!r}")
    declared: dict[str, dict[int, str]] = {}
    for entry in config.inputs:
        if entry.name is not None:
            name, index = _port(entry.name, nodes, "input")
            declared.setdefault(name, {})[index] = entry.name
    outputs = {name: _port(name, nodes, "output") for name in config.outputs or ()}
    ends = [] if outputs else _ends(nodes, declared)

    cut = {name: _cut(node, nodes, declared) for name, node in nodes.items()}
    live, flags = settle_switches(running_order(cut, [name for name, _ in outputs.values()] or ends), declared)
    for name, (node, _) in outputs.items():
        if node not in live:
            raise ConfigError(f"output {name!r} lies in a branch that runs only in training")
    outputs = outputs or {name: port for end in ends if end in live for name, port in _ports(live[end]).items()}
    if not outputs:
        raise FormatError("no output depends on a Placeholder; name the tensors in `inputs` and `outputs`")

    live = settle_dropout(live)
    rates = _settle_rates(live, declared)
    order = running_order(live, [name for name, _ in outputs.values()])
    used = {node.name: node for node in order}
    fed = {
        name: declared.get(name, {0: name})
        for name in nodes
        if name in used and (name in declared or used[name].op == "Placeholder")
    }
    assumed = dict.fromkeys(flags, "false") | rates
    notes = [f"the placeholder {name!r} is taken as {value}, for inference" for name, value in assumed.items()]
    return Selection(order, fed, outputs, notes)


def _port(tensor: str, nodes: Mapping[str, Node], what: str) -> Port:
    name, index = parse_tensor_name(tensor)
    if name not in nodes:
        nearest = difflib.get_close_matches(name, nodes, n=3)
        advice = f"did you mean {' or '.join(map(repr, nearest))}?" if nearest else "`emeritus inspect` lists them"
        raise ConfigError(f"{what} {tensor!r} is not a node of the graph; {advice}")
    return name, index


def _cut(node: Node, nodes: Mapping[str, Node], fed: Container[str]) -> Node:
    """`node` without the edges that cannot change its value."""
    if node.name in fed:
        return replace(node, inputs=(), controls=())
    # A control edge orders asserts and updates, which we leave out, or places a node in a branch.
    return replace(node, controls=tuple(name for name in node.controls if _is_pivot(nodes.get(name), nodes)))


def _is_pivot(node: Node | None, nodes: Mapping[str, Node]) -> bool:
    if node is None or node.op != "Identity" or not node.inputs:
        return False
    source = nodes.get(node.inputs[0][0])
    return source is not None and source.op == "Switch"


def _ends(nodes: Mapping[str, Node], declared: Container[str]) -> list[str]:
    """The nodes that an input reaches and that nothing reads."""
    readers: dict[str, list[str]] = {}
    for node in nodes.values():
        for name, _ in node.inputs:
            readers.setdefault(name, []).append(node.name)
    queue = [name for name, node in nodes.items() if node.op == "Placeholder" or name in declared]
    reached = set(queue)
    for name in queue:
        fresh = {reader for reader in readers.get(name, ()) if reader not in reached}
        reached |= fresh
        queue += fresh
    read = {name for node in nodes.values() for name in sources(node)}
    return [
        name
        for name, node in nodes.items()
        if name in reached and name not in read and node.op not in _NEVER_AN_OUTPUT and not _is_pivot(node, nodes)
    ]


def _ports(node: Node) -> dict[str, Port]:
    count = 2 if node.op in ("TopK", "TopKV2") else node.attrs.get(_OUTPUT_COUNTS.get(node.op, ""))
    if not isinstance(count, int) or not 1 < count <= 1024:
        return {node.name: (node.name, 0)}
    return {f"{node.name}:{index}": (node.name, index) for index in range(count)}


def _settle_rates(nodes: dict[str, Node], declared: Container[str]) -> dict[str, str]:
    """Turn each placeholder that sets a dropout's strength into the constant that switches it off."""
    settled = {}
    for mask in [node for node in nodes.values() if node.op == "DropoutMask" and len(node.inputs) == 2]:
        source, value = nodes[mask.inputs[1][0]], int(bool(mask.attrs.get("keeps")))
        if source.op == "Sub" and len(source.inputs) == 2:  # rate = 1 - keep_prob, and the reverse
            one = nodes[source.inputs[0][0]].attrs.get("value")
            if isinstance(one, np.ndarray) and one.size == 1 and one.item() == 1:
                source, value = nodes[source.inputs[1][0]], 1 - value
        if source.op == "Placeholder" and source.name not in declared:
            nodes[source.name] = Node(source.name, "Const", attrs={"value": np.array(value, np.float32)})
            settled[source.name] = str(value)
    return settled
