"""Builds the NetworkPolicy that lets the pods of one process group reach each other.

Volcano's `svc` plugin shuts every child's pods off from all but that child's own. Policies add up,
so one more for each cluster lets the siblings in. A selector finds only that cluster's pods, so
those of other clusters are named by their addresses, which their agents report.
"""

from collections import defaultdict
from ipaddress import ip_network
from typing import NamedTuple

from hyperfed.jsontypes import Json
from hyperfed_hub.assignments.rendezvous import declines_policy, is_isolated
from hyperfed_hub.model.records import Child, Placement

_JOB = "volcano.sh/job-name"
# Cilium applies no ipBlock to the pods of its mesh, and finds them by a selector with this key.
_IN_ANY_CLUSTER = {"key": "io.cilium.k8s.policy.cluster", "operator": "Exists"}


class Peers(NamedTuple):
    shut: tuple[str, ...]
    """The children in one cluster that Volcano shuts off."""
    names: tuple[str, ...]
    """All children."""
    addresses: tuple[str, ...]
    """The IP addresses of the pods in other clusters."""


def _by_cluster(placement: Placement) -> dict[str, list[Child]]:
    found = defaultdict(list)
    for child in placement.children.values():
        if child.placed and is_isolated(child):
            found[child.cluster].append(child)
    return found


def spans_clusters(placement: Placement) -> bool:
    return len(_by_cluster(placement)) > 1


def peers_of(placement: Placement) -> dict[str, Peers]:
    """Each cluster's policy, by the key of its owner: the first child there that is placed."""
    by_cluster, peers = _by_cluster(placement), {}
    names = tuple(child.name for child in placement.children.values()) if by_cluster else ()
    for cluster, own in by_cluster.items():
        if shut := tuple(c.name for c in own if not declines_policy(c.template.spec)):
            others = (c for name, there in by_cluster.items() if name != cluster for c in there)
            addresses = {address for child in others for address in child.addresses}
            peers[own[0].key] = Peers(shut, names, tuple(sorted(addresses)))
    return peers


def policy_spec(peers: Peers) -> Json:
    siblings = _among(peers.names)
    sources = [
        {"podSelector": {"matchExpressions": [siblings]}},
        {"podSelector": {"matchExpressions": [siblings, _IN_ANY_CLUSTER]}},
        *({"ipBlock": {"cidr": str(ip_network(address))}} for address in peers.addresses),
    ]
    return {
        "podSelector": {"matchExpressions": [_among(peers.shut)]},
        "policyTypes": ["Ingress"],
        "ingress": [{"from": sources}],
    }


def _among(names: tuple[str, ...]) -> Json:
    return {"key": _JOB, "operator": "In", "values": list(names)}
