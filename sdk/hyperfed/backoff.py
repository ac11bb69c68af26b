"""Computes exponential backoff between retries."""


def doubling(failures: int, first: float, limit: float) -> float:
    """Return the pause after this many failures in a row, counted from one."""
    return min(first * 2.0 ** min(failures - 1, 32), limit)
