"""SGLang's scheduler service over gRPC. Only `--grpc-port` imports this, since its packages are an extra."""

from kt_service.server.api.grpc.listener import listen

__all__ = ["listen"]
