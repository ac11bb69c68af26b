"""Reads the names of MIG profiles, such as `1g.10gb`: the slices that a GPU is cut into."""

import re
from fractions import Fraction

from hyperfed.quantity import UNIT

PROFILE = re.compile(r"(?:([1-7])c\.)?(([1-7])g\.(\d{1,4})gb)(?:[-+._][a-z.]{1,20})?")

_OF_FOUR = frozenset({"1g.6gb", "2g.12gb", "4g.24gb", "1g.24gb", "2g.48gb", "4g.96gb"})
"""The profiles of the GPUs that have four compute slices, the A30 and the RTX PRO 6000."""


def mig_fraction(profile: str) -> Fraction | None:
    """Return the part of a GPU's compute slices that a profile has, or None if it is no profile."""
    if not (match := PROFILE.fullmatch(profile)):
        return None
    subdivided, plain, slices, _ = match.groups()
    return Fraction(int(subdivided or slices), 4 if plain in _OF_FOUR else 7)


def mig_share(profile: str) -> int:
    """Return what one slice is charged, in thousandths of a GPU. An unknown profile costs a GPU.

    It is rounded down, so that all the slices of a GPU fit in a quota of one.
    """
    return int(UNIT * (mig_fraction(profile) or 1))
