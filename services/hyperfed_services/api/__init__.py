"""Serves the gRPC API that clients call, and validates and stores their objects."""
