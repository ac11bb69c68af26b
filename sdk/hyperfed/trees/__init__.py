"""Builds the tree of a workload: its components, with their pods and resources."""

from hyperfed.trees.building import build_tree
from hyperfed.trees.definition import Definition, read_definition
from hyperfed.trees.node import Node, Pod, Totals
from hyperfed.trees.outlining import with_outline

__all__ = ["Definition", "Node", "Pod", "Totals", "build_tree", "read_definition", "with_outline"]
