"""Holds the gRPC stubs that `make generate` writes from protos/."""
