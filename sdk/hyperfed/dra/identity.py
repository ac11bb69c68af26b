"""Picks out the attributes that tell like devices apart, and the selectors that read them.

The hub isn't told these attributes, which would take more memory than all else about a node. So
the agents evaluate such selectors for it.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress

from hyperfed.dra.cel.selector import Selector, SelectorError, compile_selector
from hyperfed.dra.claims import LONGEST_CLAIMS, content_of, read_spec
from hyperfed.jsontypes import Json

MOST_SELECTORS = 16
_MOST_COST = 200_000
_IDENTITY = re.compile(
    r"\w*([ug]uid|serial(number)?|busid|address)|index|minor|id|mac|ipv[46]|ifname|pcieroot",
    re.IGNORECASE,
)


def is_identity(attribute: str) -> bool:
    return bool(_IDENTITY.fullmatch(attribute.rpartition("/")[2]))


def selectors_in(content: str) -> list[str]:
    with suppress(ValueError):
        choices = read_spec(content).choices if len(content) <= LONGEST_CLAIMS else ()
        return [expression for choice in choices for expression in choice.selectors]
    return []


def identity_selectors(claims: Iterable[Json]) -> list[str]:
    """Return those selectors of these claims and templates that the agents have to evaluate."""
    expressions = {each for claim in claims for each in selectors_in(content_of(claim))}
    # Most selectors are passed over by their text, which spares compiling them.
    likely = (each for each in expressions if _may_read_identity(each))
    return affordable(likely, lambda s: s.computes_names or any(map(is_identity, s.words)))


def _may_read_identity(expression: str) -> bool:
    indexes = re.search(r"\[\??\s*(?!\?|\s|'[\w./-]*'\]|\"[\w./-]*\"\])", expression)
    return bool(indexes) or any(map(is_identity, re.findall(r"\w{1,32}", expression)))


def affordable(expressions: Iterable[str], wanted: Callable[[Selector], bool]) -> list[str]:
    """Return the shortest of the wanted selectors, as many as may be run for every device."""
    chosen, left = list[str](), _MOST_COST
    for expression in sorted(expressions, key=lambda text: (len(text), text)):
        with suppress(SelectorError):
            if wanted(selector := compile_selector(expression)) and selector.cost <= left:
                chosen.append(expression)
                left -= selector.cost
        if len(chosen) == MOST_SELECTORS:
            break
    return chosen
