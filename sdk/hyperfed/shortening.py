"""Shortens the messages that members write, since they end up in etcd values of limited size."""

LONGEST_MESSAGE = 4096
"""As long as Kubernetes lets a container's termination message be."""

_LEAST = 600
_FOR_ALL_CHILDREN = 64 * 1024


def shortened(text: str, limit: int = LONGEST_MESSAGE) -> str:
    """Cut out the middle, and say so: the subject comes first, and the cause usually last."""
    if len(text) <= limit:
        return text
    gap = f" [shortened from {len(text)} characters] "
    half = max(limit - len(gap), 2) // 2
    return text[:half] + gap + text[-half:]


def limit_among(children: int) -> int:
    """Return the length that each child's message may have, when all share one value."""
    return max(_FOR_ALL_CHILDREN // max(children, 1), _LEAST)
