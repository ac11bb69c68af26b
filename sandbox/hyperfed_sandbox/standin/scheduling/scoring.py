"""Scores the nodes that a pod fits on, as a scheduler with default settings does."""

import math
from collections.abc import Mapping

from hyperfed.quantity import UNIT

AFFINITY_WEIGHT = 2
TAINT_WEIGHT = 3

_BEST = 100
_ASSUMED = {"cpu": UNIT // 10, "memory": 200 * 1024**2 * UNIT}
"""What a pod that asks for none counts as, when the emptiest node is sought."""
_ALL_UP_TO = 100

Amounts = Mapping[str, int]


def sample_size(nodes: int) -> int:
    """In a large cluster, the search ends once this many nodes fit, preferred or not."""
    return max(_ALL_UP_TO, nodes * max(50 - nodes // 125, 5) // 100)


def relative(value: int, highest: int) -> int:
    return _BEST * value // highest if highest else 0


def resource_score(asked: Amounts, used: Amounts, total: Amounts, *, volcano: bool) -> float:
    """Volcano's `binpack` about cancels the pull of empty nodes, and leaves that of balance.

    Balance counts NVIDIA's GPUs. So a pod that takes more of a node's GPUs than of its CPUs goes
    to the emptiest node, and one that takes less goes to a full one.
    """

    def share(name: str, amount: int) -> float:
        return min((used.get(name, 0) + amount) / total[name], 1)

    present = [name for name in _ASSUMED if total.get(name)]
    free = [int(_BEST * (1 - share(name, asked.get(name) or _ASSUMED[name]))) for name in present]
    score: float = sum(free) // len(free) if free else 0
    packed = [share(name, asked[name]) for name in present if name in asked]
    shares = [share(name, asked.get(name, 0)) for name in present]
    gpus = volcano and "nvidia.com/gpu" in asked
    if gpus:
        shares.append(share("nvidia.com/gpu", asked["nvidia.com/gpu"]))
    if packed or gpus:
        mean = sum(shares) / len(shares)
        score += int(_BEST * (1 - math.sqrt(sum((s - mean) ** 2 for s in shares) / len(shares))))
    return score + (_BEST * sum(packed) / len(packed) if volcano and packed else 0)
