"""Gives freed memory back to the system."""

import asyncio
import ctypes
import sys

_LARGE_BYTES = 8 << 20


def release_after(request_bytes: int) -> None:
    """gRPC reads a large request in many small blocks, which glibc would keep for good."""
    large = request_bytes >= _LARGE_BYTES and sys.platform == "linux"
    if large and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        # By then the answer has gone out, and gRPC has let go of the request.
        for delay in (0.5, 5):
            asyncio.get_running_loop().call_later(delay, trim, 0)
