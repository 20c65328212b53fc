"""SGLang's scheduler service over gRPC. Only `--grpc-port` imports this, since its packages are an extra."""
