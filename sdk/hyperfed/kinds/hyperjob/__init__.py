"""Supports Volcano's HyperJob."""
