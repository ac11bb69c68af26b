"""Adds up the resources that children are charged to their queues."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from hyperfed.kinds.template import Template
from hyperfed_hub.model.records import Child

Usage = defaultdict[str, Counter[str]]
"""Resources by queue."""


def usage_of(templates: Iterable[Template]) -> Usage:
    total: Usage = defaultdict(Counter)
    for template in templates:
        total[template.queue].update(template.requests)
    return total


def usage_of_children(children: Iterable[Child]) -> Usage:
    total: Usage = defaultdict(Counter)
    for child in children:
        if charge := child.charge:
            total[child.template.queue].update(charge)
    return total
