"""Holds the scorers, one preference to a file. `plugins/registry.py` lists them."""
