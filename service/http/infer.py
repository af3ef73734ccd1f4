"""`POST /v2/models/{name}/infer`: the Open Inference Protocol, with binary tensors."""

import math
from dataclasses import dataclass
from typing import Any

from model_store.errors import InputError, ShapeError
from model_store.model import Model
from model_store.tensors import DATATYPES, FREE, Array
from service.codecs import json_text, protocol, tensors
from service.codecs.offload import INLINE_BYTES, offload
from service.codecs.tensors import Buffer, shown
from service.core import Core
from service.http.exchange import JSON, Exchange, Headers
from service.request import Answer, Request
from service.served import ServedModel

HEADER_LENGTH = b"inference-header-content-length"
BINARY = b"application/octet-stream"


@dataclass(slots=True)
class _Message:
    id: str | None
    parameters: dict[str, Any]
    inputs: dict[str, Array]
    outputs: dict[str, tuple[bool, int]]
    """For each output asked for: whether as binary, and as how many classes."""
    binary: bool


async def infer(
    core: Core, served: ServedModel, exchange: Exchange, deadline: float | None
) -> tuple[bytes, bytes, Headers]:
    json_length = _json_length(exchange.headers.get(HEADER_LENGTH))
    body = await exchange.body(core.settings.max_request_bytes, json_length or 0)
    if json_length == 0:
        message = _read_bare(served.model, body)
    elif (json_length or len(body)) > INLINE_BYTES:
        message = await offload.decode(len(body), _read, body, json_length)
    else:
        message = _read(body, json_length)
    if protocol.has_bytes(message.inputs):
        message.inputs = await offload.decode(len(body), protocol.decode_bytes, served.model, message.inputs)
    del body

    request = Request(message.inputs, list(message.outputs) or None, deadline, None, exchange.id)
    request.traceparent = exchange.header(b"traceparent")
    if message.parameters:
        request.step = protocol.read_step(message.parameters)
        request.deadline = protocol.earliest_deadline(message.parameters, exchange.started, deadline)
        if request.step and any(classes for _, classes in message.outputs.values()):
            request.rehearse = lambda outputs: _write(served, message, outputs)
    outputs = await core.infer(served, request)

    message.id = message.id or exchange.id
    only_binary = message.binary and not message.outputs
    if not only_binary and sum([array.nbytes for array in outputs.values()]) > INLINE_BYTES:
        return await offload.encode(_write, served, message, outputs)
    return _write(served, message, outputs)


def _json_length(header: bytes | None) -> int | None:
    if header is None:
        return None
    if not header.isdigit() or len(header) > 18:
        found = shown(header.decode("latin-1"))
        raise InputError(f"Inference-Header-Content-Length: got {found}, expected a number of bytes")
    return int(header)


def _read(body: Buffer, json_length: int | None) -> _Message:
    if json_length is None:
        json_length = len(body)
    elif json_length > len(body):
        raise InputError(f"Inference-Header-Content-Length is {json_length}, but the body has {len(body)} bytes")
    view = memoryview(body)
    document = json_text.parse_object(view[:json_length])
    request_id = document.get("id")
    if request_id is not None and type(request_id) is not str:
        raise InputError(f"'id': got {shown(request_id)}, expected a string")

    inputs: dict[str, Array] = {}
    offset = json_length
    for tensor in _tensors(document.get("inputs"), "inputs"):
        name = tensor["name"]
        protocol.check_new(inputs, name, "input")
        inputs[name], offset = _read_input(name, tensor, view, offset)
    if offset != len(body):
        raise InputError(f"got {len(body) - json_length} bytes after the JSON, expected {offset - json_length}")

    parameters = _parameters(document)
    binary = protocol.flag(parameters, "binary_data_output")
    outputs: dict[str, tuple[bool, int]] = {}
    if document.get("outputs") is not None:
        for tensor in _tensors(document["outputs"], "outputs"):
            name, own = tensor["name"], _parameters(tensor)
            protocol.check_new(outputs, name, "output")
            outputs[name] = protocol.flag(own, "binary_data", binary), protocol.read_classes(name, own)
    return _Message(request_id, parameters, inputs, outputs, binary)


def _read_input(name: str, tensor: dict[str, Any], body: memoryview, offset: int) -> tuple[Array, int]:
    """The array, and the offset of the next binary tensor."""
    dtype = tensors.read_dtype(name, tensor.get("datatype"))
    shape = tensors.read_shape(name, tensor.get("shape"))
    size, data = _parameters(tensor).get("binary_data_size"), tensor.get("data")
    if (size is None) == (data is None):
        found = "neither" if size is None else "both"
        raise InputError(f"input {name!r}: got {found} of 'data' and the parameter 'binary_data_size', expected one")
    if size is None:
        values = json_text.to_array(name, data, dtype)
        if values.ndim > 1 and values.size and values.shape != shape:
            raise ShapeError(f"input {name!r}: got data nested as {list(values.shape)}, expected {list(shape)} or flat")
        return tensors.shaped(name, values, shape), offset
    if type(size) is not int or not 0 <= size <= len(body) - offset:
        raise InputError(
            f"input {name!r}: got binary_data_size {shown(size)}, expected at most the {len(body) - offset} bytes "
            "that remain after the JSON, whose length Inference-Header-Content-Length gives"
        )
    return tensors.from_raw(name, body[offset : offset + size], dtype, shape), offset + size


def _read_bare(model: Model, body: Buffer) -> _Message:
    """A body that is one tensor's bytes and nothing else."""
    spec = tensors.spec_of(model.inputs, None)
    if spec.datatype == "BYTES":
        return _Message(None, {}, {spec.name: tensors.from_elements(spec.name, [bytes(body)])}, {}, binary=True)
    if spec.shape is None or spec.shape.count(FREE) > 1:
        raise ShapeError(f"input {spec.name!r} has more than one free axis, so bare bytes do not tell its shape")
    step = spec.dtype.itemsize * math.prod(size for size in spec.shape if size != FREE)
    shape = tuple(max(len(body) // max(step, 1), 1) if size == FREE else size for size in spec.shape)
    return _Message(None, {}, {spec.name: tensors.from_raw(spec.name, body, spec.dtype, shape)}, {}, binary=True)


def _tensors(items: Any, what: str) -> list[dict[str, Any]]:
    if type(items) is not list:
        raise InputError(f"{what!r}: got {shown(items)}, expected a list of objects, each with a 'name'")
    tensors.check_count(items, what)
    for item in items:
        if type(item) is not dict or type(item.get("name")) is not str:
            raise InputError(f"{what!r}: got {shown(item)}, expected an object with a 'name'")
    return items


def _parameters(owner: dict[str, Any]) -> dict[str, Any]:
    parameters = owner.get("parameters")
    if type(parameters) is dict:
        return parameters
    if parameters is not None:
        raise InputError(f"'parameters': got {shown(parameters)}, expected an object")
    return {}


def _write(served: ServedModel, message: _Message, outputs: Answer) -> tuple[bytes, bytes, Headers]:
    described = []
    raw = []
    for name, array in outputs.items():
        binary, classes = message.outputs.get(name) or (message.binary, 0)
        if classes:
            array = protocol.classify(served.model, name, array, classes)
        tensor: dict[str, Any] = {"name": name, "datatype": DATATYPES[array.dtype], "shape": array.shape}
        if binary:
            raw.append(tensors.to_raw(array))
            tensor["parameters"] = {"binary_data_size": len(raw[-1])}
        else:
            tensor["data"] = array.ravel()
        described.append(tensor)
    text = json_text.dump(
        {"model_name": served.name, "model_version": str(served.version), "id": message.id, "outputs": described}
    )
    if not raw:
        return JSON, text, ()
    return BINARY, b"".join([text, *raw]), [(HEADER_LENGTH, b"%d" % len(text))]
