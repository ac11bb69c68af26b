"""Bounds on the messages that members write, which end up in values that etcd limits."""

LONGEST_MESSAGE = 4096
"""As long as Kubernetes lets a container's termination message be."""

_LEAST = 600
_FOR_ALL_CHILDREN = 64 * 1024


def shortened(text: str, limit: int = LONGEST_MESSAGE) -> str:
    """It loses its middle, and says so: the subject comes first, and the cause mostly last."""
    if len(text) <= limit:
        return text
    gap = f" [shortened from {len(text)} characters] "
    half = max(limit - len(gap), 2) // 2
    return text[:half] + gap + text[-half:]


def limit_among(children: int) -> int:
    """For the message of each of that many children, which share one value."""
    return max(_FOR_ALL_CHILDREN // max(children, 1), _LEAST)
