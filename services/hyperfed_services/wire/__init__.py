"""Converts between protobuf messages and the hub's own types. It does no I/O."""
