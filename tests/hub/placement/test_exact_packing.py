"""Tests the exact packing of two sizes, against trying every assignment."""

import random
from collections import Counter
from itertools import product

from hyperfed_hub.placement.exact_packing import pack


def fits(slots, sizes, clusters):
    used = Counter()
    for size, name in zip(sizes, clusters, strict=True):
        used[name] += size
    return used <= Counter(slots)


def test_it_finds_a_packing_exactly_when_there_is_one():
    rng = random.Random(1)
    for _ in range(200):
        slots = {name: rng.randint(0, 9) for name in "abc"}
        sizes, counts = (rng.randint(1, 4), rng.randint(1, 4)), (rng.randint(1, 3), 2)
        each = [sizes[0]] * counts[0] + [sizes[1]] * counts[1]
        if packed := pack(slots, sizes, counts):
            assert fits(slots, each, [*packed[0], *packed[1]])
        else:
            assert not any(fits(slots, each, way) for way in product(slots, repeat=len(each)))
