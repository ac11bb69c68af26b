"""Holds the mutators, one to a file. `plugins/registry.py` lists them."""
