"""Defines `Schema`, which says how objects of one kind are validated."""

from collections.abc import Callable
from typing import NamedTuple

from hyperfed.jsontypes import Json
from hyperfed.manifests.validation.fields import Manifest
from hyperfed.manifests.validation.report import Report

Rules = Callable[[Json, Report], None]


class Schema(NamedTuple):
    model: type[Manifest]
    """The names and types of the fields."""
    rules: Rules | None = None
    """Further checks, which may also normalise the object in place.

    They run even if the model has found faults, so that the user sees all faults at once. So they
    must ask `Report.sound` before they rely on a field's type.
    """
    prepare: Rules | None = None
    """Runs before the model, on an object of which no type has been checked yet."""
    evolving: bool = False
    """Whether an unknown field in the spec is only a warning, since a member may know it."""
