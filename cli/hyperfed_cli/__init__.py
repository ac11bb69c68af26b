"""Implements the `hyperfed` command."""
