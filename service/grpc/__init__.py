"""The gRPC transport."""

from service.grpc.listener import GrpcListener

__all__ = ["GrpcListener"]
