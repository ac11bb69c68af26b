"""Packs a folder of code into a *bundle*: a gzipped tar archive that is known by its hash.

`packing.pack` makes one, and a client's `upload_bundle` sends it to the hub.
"""
