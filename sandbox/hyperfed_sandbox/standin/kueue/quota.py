"""Works out how much a ClusterQueue may use, from the tree of its cohorts and their Workloads."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from hyperfed.jsontypes import Json
from hyperfed.pods import amounts
from hyperfed.quantity import parse_quantity
from hyperfed_sandbox.standin.kueue.workloads import admission_of
from hyperfed_sandbox.standin.objects import status_of

FlavorResource = tuple[str, str]
Usage = Counter[FlavorResource]


def usage_of(workload: Json) -> Usage:
    spare = {p["name"]: p["count"] for p in status_of(workload).get("reclaimablePods") or ()}
    usage = Usage()
    for each in admission_of(workload).get("podSetAssignments") or ():
        count = each["count"]
        for name, amount in amounts(each.get("resourceUsage")).items() if count else ():
            needed = max(count - spare.get(each["name"], 0), 0)
            usage[each["flavors"][name], name] += amount * needed // count
    return usage


class Node:
    """A ClusterQueue or a Cohort. Only a ClusterQueue has `usage` of its own."""

    def __init__(self) -> None:
        self.limits: dict[FlavorResource, Json] = {}
        self.parent: Node | None = None
        self.children: list[Node] = []
        self.usage = Usage()

    @property
    def root(self) -> "Node":
        return self.parent.root if self.parent else self

    def limit(self, key: FlavorResource, field: str) -> int | None:
        given = self.limits.get(key, {}).get(field)
        return None if given is None else parse_quantity(given)

    def quota(self, key: FlavorResource) -> int:
        lent = sum(child.quota(key) - child.guaranteed(key) for child in self.children)
        return (self.limit(key, "nominalQuota") or 0) + lent

    def guaranteed(self, key: FlavorResource) -> int:
        limit = self.limit(key, "lendingLimit")
        return 0 if limit is None else max(self.quota(key) - limit, 0)

    def used(self, key: FlavorResource) -> int:
        below = sum(max(child.used(key) - child.guaranteed(key), 0) for child in self.children)
        return self.usage[key] + below

    def available(self, key: FlavorResource, *, if_idle: bool = False) -> int:
        used = 0 if if_idle else self.used(key)
        if not self.parent:
            return self.quota(key) - used
        own = max(self.guaranteed(key) - used, 0)
        total = own + self.parent.available(key, if_idle=if_idle)
        limit = self.limit(key, "borrowingLimit")
        return total if limit is None else min(total, self.quota(key) + limit - used)

    def borrows(self, keys: Iterable[FlavorResource]) -> bool:
        return any(self.used(key) > self.quota(key) for key in keys)


def build_tree(
    queues: Mapping[str, Json], cohorts: Mapping[str, Json], workloads: Iterable[Json]
) -> dict[str, Node]:
    """Return the node of each ClusterQueue, by name."""
    leaves, inner = defaultdict[str, Node](Node), defaultdict[str, Node](Node)
    for nodes, objects, field in ((leaves, queues, "cohortName"), (inner, cohorts, "parentName")):
        for name, obj in objects.items():
            node, spec = nodes[name], obj.get("spec") or {}
            node.limits = {
                (flavor["name"], item["name"]): item
                for group in spec.get("resourceGroups") or ()
                for flavor in group["flavors"]
                for item in flavor["resources"]
            }
            if spec.get(field) and (parent := inner[spec[field]]).root is not node:
                node.parent = parent
                parent.children.append(node)
    for workload in workloads:
        if (name := admission_of(workload).get("clusterQueue", "")) in leaves:
            leaves[name].usage.update(usage_of(workload))
    return dict(leaves)
