"""The names that the released SDK documents still exist, and still take the same arguments."""

import inspect
import json
from functools import reduce
from importlib import import_module
from pathlib import Path

import pytest

RELEASED = json.loads((Path(__file__).parent / "sdk_names.json").read_text())
"""By module and name, from a86b07d: a function's parameters or a class's fields."""


def fields_of(thing):
    if hasattr(thing, "model_fields"):
        return list(thing.model_fields)
    if inspect.isclass(thing) and issubclass(thing, Exception):
        return []
    return list(inspect.signature(thing).parameters) if callable(thing) else []


@pytest.mark.parametrize("module", RELEASED)
def test_released_names(module):
    for name, released in RELEASED[module].items():
        present = fields_of(reduce(getattr, name.split("."), import_module(module)))
        assert [field for field in present if field in released] == released, name
