"""Draws jobs with the annotation `gpus`, and says which pods the hub may give them."""

from tests.simulation.hardware.needs import Needs

POD_SIZES = {2: (2,), 4: (4,), 8: (8,), 12: (6, 4, 3), 16: (8, 4)}
"""By total, on nodes of 8 GPUs."""


def with_totals(shape, random, hardware):
    """Its `pods` and `gpus` are those of its smallest total, in the largest pods."""
    types = ("", "H100", "A100", "A100-80GB") if hardware else ("",)
    drawn = [
        (random.choice(types), random.choice([*POD_SIZES])) for _ in range(random.randint(1, 3))
    ]
    least = min(gpus for _, gpus in drawn)
    return shape._replace(
        kind="auto",
        children=1,
        minimum=0,
        gpus=POD_SIZES[least][0],
        pods=least // POD_SIZES[least][0],
        needs=Needs() if hardware else None,
        totals=tuple(drawn),
        distributed=any(gpus > 8 for _, gpus in drawn) or random.random() < 0.5,
    )


def allows(shape, gpus, per_pod):
    return any(gpus == total and per_pod in POD_SIZES[total] for _, total in shape.totals)


def as_splits(shape):
    """The ordinary jobs that it may run as."""
    for gpu_type, total in shape.totals:
        needs = Needs((gpu_type,) if gpu_type else ("H100", "A100"))
        for gpus in POD_SIZES[total]:
            yield shape._replace(totals=(), pods=total // gpus, gpus=gpus, needs=needs)
