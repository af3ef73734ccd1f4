"""The JSON Schemas of the OpenAPI document."""

from typing import Any, TypeAlias

from model_store.config import MAX_RANK
from model_store.tensors import DTYPES

Schema: TypeAlias = dict[str, Any]

STRING: Schema = {"type": "string"}
BOOLEAN: Schema = {"type": "boolean"}
COUNT: Schema = {"type": "integer", "minimum": 0}
FILE: Schema = {"type": "string", "format": "binary"}


def ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def array(items: Schema, **more: Any) -> Schema:
    return {"type": "array", "items": items, **more}


def mapping(values: Schema) -> Schema:
    return {"type": "object", "additionalProperties": values}


def record(*required: str, **properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(required)}


def whole(**properties: Schema) -> Schema:
    return record(*properties, **properties)


def nullable(schema: Schema) -> Schema:
    return {"anyOf": [schema, {"type": "null"}]}


def said(description: str, schema: Schema) -> Schema:
    return {**schema, "description": description}


def _one_or_named(schema: Schema) -> Schema:
    return whole(inputs=said("By name or, for a model with one input, bare.", {"anyOf": [mapping(schema), schema]}))


_SIZES = said("-1 is a free size.", array({"type": "integer", "minimum": -1}))
_DATATYPE = {"type": "string", "enum": list(DTYPES)}
_TENSOR = whole(name=STRING, datatype=_DATATYPE, shape=_SIZES)
_LOOSE_TENSOR = record("name", name=STRING, datatype=nullable(_DATATYPE), shape=nullable(_SIZES))
_CONFIGURED = record("name", "data_type", "dims", name=STRING, data_type=STRING, dims=_SIZES, format=STRING)
_BINARY_SIZE = record(binary_data_size=said("The tensor's bytes follow the JSON, in place of `data`.", COUNT))

SCHEMAS: dict[str, Schema] = {
    "Error": whole(error=STRING),
    "Values": said(
        'Nested lists. Values that are not finite are "NaN", "Infinity" and "-Infinity".',
        {"anyOf": [{"type": "number"}, BOOLEAN, STRING, array(ref("Values"))]},
    ),
    "Shape": array(COUNT, maxItems=MAX_RANK),
    "PredictRequest": _one_or_named(ref("Values")),
    "PredictResponse": record(
        "model",
        "version",
        "outputs",
        model=STRING,
        version=COUNT,
        outputs=mapping(ref("Values")),
        predictions=said(
            "For a model with labels, the best classes of each row.",
            array(array(whole(index=COUNT, label=STRING, score={"type": ["number", "string"]}))),
        ),
    ),
    "ShapeRequest": _one_or_named(ref("Shape")) | {"examples": [{"inputs": [8, 1, 28, 28]}]},
    "ShapeResponse": whole(outputs=mapping(said("-1 is a size that depends on the values.", _SIZES))),
    "Model": record(
        "name",
        "state",
        "error",
        name=STRING,
        state={"type": "string", "enum": ["ready", "loading", "unloaded", "failed"]},
        error=nullable(STRING),
        format=nullable(STRING),
        version=nullable(COUNT),
        versions=array(COUNT),
        device=STRING,
        inputs=array(_LOOSE_TENSOR),
        outputs=array(_LOOSE_TENSOR),
    ),
    "Readiness": record("ready", live=BOOLEAN, ready=BOOLEAN, name=STRING, error=STRING, reasons=mapping(STRING)),
    "ServerMetadata": whole(name=STRING, version=STRING, extensions=array(STRING)),
    "ModelMetadata": whole(
        name=STRING, versions=array(STRING), platform=STRING, inputs=array(_TENSOR), outputs=array(_TENSOR)
    ),
    "ModelConfig": record(
        "name",
        "max_batch_size",
        "input",
        "output",
        name=STRING,
        platform=STRING,
        backend=STRING,
        max_batch_size=said("Above 0, every `dims` leaves out the batch axis.", COUNT),
        input=array(_CONFIGURED),
        output=array(_CONFIGURED),
        dynamic_batching=record(),
        sequence_batching=whole(max_sequence_idle_microseconds=COUNT),
    ),
    "Statistics": whole(
        model_stats=array(
            whole(
                name=STRING,
                version=STRING,
                last_inference=said("Milliseconds since the epoch.", COUNT),
                inference_count=said("Rows.", COUNT),
                execution_count=said("Forwards.", COUNT),
                inference_stats=mapping(whole(count=COUNT, ns=COUNT)),
                batch_stats=array(whole(batch_size=COUNT)),
            )
        )
    ),
    "InferRequest": record(
        "inputs",
        id=STRING,
        parameters=record(
            binary_data_output=BOOLEAN,
            sequence_id={"anyOf": [COUNT, STRING]},
            sequence_start=BOOLEAN,
            sequence_end=BOOLEAN,
            timeout_ms={"type": "number", "minimum": 0},
        ),
        inputs=array(
            record(
                "name",
                "datatype",
                "shape",
                name=STRING,
                datatype=said("BYTES holds pictures, in base64 when in `data`.", _DATATYPE),
                shape=ref("Shape"),
                data=ref("Values"),
                parameters=_BINARY_SIZE,
            )
        ),
        outputs=array(record("name", name=STRING, parameters=record(binary_data=BOOLEAN, classification=COUNT))),
    ),
    "InferResponse": whole(
        model_name=STRING,
        model_version=STRING,
        id=STRING,
        outputs=array(
            record(*_TENSOR["required"], **_TENSOR["properties"], data=array(ref("Values")), parameters=_BINARY_SIZE)
        ),
    ),
    "RepositoryIndex": array(
        whole(
            name=STRING,
            version=STRING,
            state={"type": "string", "enum": ["READY", "LOADING", "UNAVAILABLE"]},
            reason=STRING,
        )
    ),
}
