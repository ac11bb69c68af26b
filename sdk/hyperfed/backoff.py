"""Growing pauses between tries."""


def doubling(failures: int, first: float, limit: float) -> float:
    """The pause after so many failures in a row, counted from one."""
    return min(first * 2.0 ** min(failures - 1, 32), limit)
