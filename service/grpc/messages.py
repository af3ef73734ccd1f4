"""Message classes for proto/, from the compiled descriptors.

They live in a private pool: tritonclient, kserve and mlserver each put the package `inference` in the default one,
and a second copy there fails at import.
"""

from importlib.resources import files
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2

INFERENCE = "inference.GRPCInferenceService"
MODELS = "emeritus.v1.Models"
HEALTH = "grpc.health.v1.Health"
REFLECTION = "grpc.reflection.v1alpha.ServerReflection"

POOL = descriptor_pool.DescriptorPool()
for _file in descriptor_pb2.FileDescriptorSet.FromString((files(__package__) / "descriptors.binpb").read_bytes()).file:
    POOL.Add(_file)
for _module in (health_pb2, reflection_pb2):
    POOL.AddSerializedFile(_module.DESCRIPTOR.serialized_pb)


def message_class(full_name: str) -> Any:
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(full_name))
