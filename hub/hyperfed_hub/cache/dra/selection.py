"""Finds the groups of devices that a request selects, by its class and its own selectors."""

from functools import lru_cache
from typing import NamedTuple

from hyperfed.dra.cel.selector import SelectorError, compile_selector
from hyperfed.dra.claims import Choice
from hyperfed.dra.inventory import Group, Inventory, digest
from hyperfed.pods import untolerated


class Miss(NamedTuple):
    """Why a request doesn't select a group of its class."""

    expression: str
    """The first selector that the group doesn't pass. Empty for one of the class."""
    error: str = ""
    """Empty if it gives false."""
    awaited: bool = False
    """Only the agent can evaluate it, and hasn't."""


class Selection(NamedTuple):
    selected: frozenset[Group]
    usable: frozenset[Group]
    """Those of `selected` whose taints it tolerates."""
    misses: dict[Group, Miss]


@lru_cache(maxsize=8192)
def select(choice: Choice, inventory: Inventory) -> Selection:
    selected, misses = set(), {}
    for group in inventory.groups:
        if error := group.class_errors.get(choice.device_class):
            misses[group] = Miss("", error)
        elif choice.device_class in group.classes:
            found = (_miss(expression, group, inventory) for expression in choice.selectors)
            if miss := next(filter(None, found), None):
                misses[group] = miss
            else:
                selected.add(group)
    usable = (group for group in selected if not untolerated(group.taints, choice.tolerations))
    return Selection(frozenset(selected), frozenset(usable), misses)


def _miss(expression: str, group: Group, inventory: Inventory) -> Miss | None:
    try:
        selector = compile_selector(expression)
    except SelectorError:
        return None  # An API server has accepted it, so it is left to the member's scheduler.
    if not any(map(selector.reads, group.hidden)):
        outcome = selector.evaluate(group.fields)
    elif (key := digest(expression)) in inventory.evaluated:
        outcome = group.outcomes.get(key, False)
    else:
        return Miss(expression, awaited=True)
    return None if outcome is True else Miss(expression, outcome or "")
