"""Decodes reported nodes. Most are alike, so each distinct value is decoded and kept once."""

from collections.abc import Mapping
from functools import lru_cache
from sys import intern

from hyperfed.pods import HOSTNAME, Taint
from hyperfed.v1 import member_pb2
from hyperfed.v1.unparsed_pb2 import HalfParsedChild, HalfParsedReport, HalfParsedUsage, Label
from hyperfed_hub.model.interning import HostLabels, shared, shared_labels
from hyperfed_hub.model.reports import Amounts, Node

_KEPT = 4096
_LONGEST_PRODUCT = 64
_HOSTNAME = Label(key=HOSTNAME, value="x").SerializeToString()[:-2]
"""How that label begins. The length of its value and the value follow."""


def read_nodes(report: HalfParsedReport) -> dict[str, Node]:
    nodes = (
        Node(
            name := intern(node.name),
            _amounts(*node.allocatable[:]),
            _labels(name, node.labels[:]),
            _taints(*node.taints[:]),
            node.ready,
            node.unschedulable,
            intern(node.gpu_product[:_LONGEST_PRODUCT]),
        )
        for node in report.nodes[:]
    )
    return {node.name: node for node in nodes}


def read_usage(report: HalfParsedReport | HalfParsedChild) -> dict[str, Amounts]:
    # A slice is one call, where iterating takes one for each element and an exception.
    return {intern(usage.name): _amounts(*usage.used[:]) for usage in report.usage[:]}


def _labels(name: str, entries: list[bytes]) -> Mapping[str, str]:
    """Shares labels between nodes, which usually differ only in their hostname label."""
    raw = name.encode()
    if len(raw) < 128 and (own := b"%b%c%b" % (_HOSTNAME, len(raw), raw)) in entries:
        rest = entries.copy()
        rest.remove(own)
        if HOSTNAME not in (others := _other_labels(*rest)):
            return HostLabels(name, others)
    return shared_labels(name, dict(map(_label, entries)))


@lru_cache(maxsize=_KEPT)
def _other_labels(*entries: bytes) -> Mapping[str, str]:
    return shared(dict(map(_label, entries)))


@lru_cache(maxsize=_KEPT)
def _label(entry: bytes) -> tuple[str, str]:
    label = Label.FromString(entry)
    return intern(label.key), intern(label.value)


@lru_cache(maxsize=_KEPT)
def _amounts(*entries: bytes) -> Amounts:
    usage = member_pb2.NodeUsage.FromString(HalfParsedUsage(used=entries).SerializeToString())
    return shared(usage.used)


@lru_cache(maxsize=_KEPT)
def _taints(*entries: bytes) -> tuple[Taint, ...]:
    return tuple(Taint(t.key, t.value, t.effect) for t in map(member_pb2.Taint.FromString, entries))
