"""Keeps the hub's durable state in etcd.

Services read it through `listers.py`, wait for it with `watch_cache.py`, and write with
`writer.py`.
"""
