"""Builds the live tree of an array: its counts, and below them a few of its unfinished tasks."""

from collections.abc import Sequence
from dataclasses import replace

from hyperfed import summaries
from hyperfed.jsontypes import Json
from hyperfed.kinds.defined.statuses import word_for
from hyperfed.resources import Status
from hyperfed.trees.node import Node, Totals


def array_tree(obj: Json, tasks: Sequence[Node]) -> Node:
    """Return the tree. Its totals are those of the `tasks`, which are the ones that it shows."""
    status = Status.model_validate(obj["status"])
    assert status.array
    partial = len(tasks) < status.array.running + status.array.waiting
    return Node(
        obj["metadata"]["name"],
        obj["kind"],
        Totals.sum(task.totals for task in tasks),
        [replace(task, namespace="") for task in tasks],
        namespace=obj["metadata"]["namespace"],
        status=(word_for(status.phase),),
        note=summaries.headline(status) + f"; {len(tasks)} shown" * partial,
    )
