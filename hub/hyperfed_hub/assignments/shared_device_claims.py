"""Holds pods that share a ResourceClaim to the node that the hub chose for it.

kube-scheduler allocates the claim wherever the first pod goes, and the others might not fit there.
"""

from collections.abc import Mapping

from hyperfed.pods import HOSTNAME
from hyperfed.selectors import from_labels
from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.model.records import Child, changed


def held_to_shared_claims(child: Child, members: Mapping[str, ClusterInfo]) -> Child:
    required = dict(child.required_nodes)
    for (name, _, shape), hosts in zip(child.template.pod_sets(), child.hosts, strict=False):
        devices = members[child.cluster].table.ask(shape).devices if shape.claims else None
        if devices and devices.shared and len(hosts) == 1:
            required[name] = required.get(name, ()) + from_labels({HOSTNAME: min(hosts)})
    return changed(child, required_nodes=required)
