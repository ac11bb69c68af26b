"""Packs children of two sizes into clusters exactly, by dynamic programming.

A static split has at most two sizes, and a large one that only just fits defeats the search.
"""

from collections.abc import Mapping


def pack(
    slots: Mapping[str, int], sizes: tuple[int, int], counts: tuple[int, int]
) -> tuple[list[str], list[str]] | None:
    """Return the clusters of the children of each size, or None if they don't all fit."""
    # For each number of the first size placed: the most of the second beside them, and how.
    best: dict[int, tuple[int, tuple[int, ...]]] = {0: (0, ())}
    for free in slots.values():
        before, best = best, {}
        for placed, (beside, taken) in before.items():
            for more in range(min(free // sizes[0], counts[0] - placed) + 1):
                total = beside + (free - more * sizes[0]) // sizes[1]
                if placed + more not in best or total > best[placed + more][0]:
                    best[placed + more] = total, (*taken, more)
    if counts[0] not in best or best[counts[0]][0] < counts[1]:
        return None
    firsts = dict(zip(slots, best[counts[0]][1], strict=True))
    seconds = {name: (slots[name] - n * sizes[0]) // sizes[1] for name, n in firsts.items()}
    return _repeated(firsts, counts[0]), _repeated(seconds, counts[1])


def _repeated(counts: Mapping[str, int], most: int) -> list[str]:
    return [name for name, count in counts.items() for _ in range(min(count, most))][:most]
