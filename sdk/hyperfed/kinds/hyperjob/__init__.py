"""Volcano's HyperJob."""
