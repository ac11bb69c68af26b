"""Holds the filters, one constraint to a file. `plugins/registry.py` lists them."""
