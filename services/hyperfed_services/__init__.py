"""Does all of the hub's I/O: the API, the agents' gateway, the controllers and the store.

The decisions themselves are in `hyperfed_hub`. Start reading at `server/services.py`.
"""
