"""Sums the resources that a set of pods requests on each node."""

from collections import Counter

from hyperfed.quantity import MAX_AMOUNT
from hyperfed.v1.member_pb2 import NodeUsage
from hyperfed_agent.core.model import Pod


class Usage:
    def __init__(self) -> None:
        self._used: dict[str, Counter[str]] = {}
        self._messages: dict[str, NodeUsage] = {}

    def pod_changed(self, old: Pod | None, new: Pod | None) -> list[str]:
        """Returns the nodes whose usage changed."""
        if old and new and (old.node, old.charge) == (new.node, new.charge):
            return []
        nodes = []
        for pod, sign in ((old, -1), (new, 1)):
            if pod and pod.charge:
                used = self._used.setdefault(pod.node, Counter())
                for resource, amount in pod.charge:
                    used[resource] += sign * amount
                if not used["pods"]:
                    del self._used[pod.node]
                self._messages.pop(pod.node, None)
                nodes.append(pod.node)
        return nodes

    def on(self, node: str) -> NodeUsage:
        if node not in self._used:
            return NodeUsage(name=node)
        if node not in self._messages:
            amounts = {key: min(n, MAX_AMOUNT) for key, n in self._used[node].items() if n}
            self._messages[node] = NodeUsage(name=node, used=amounts)
        return self._messages[node]

    def everywhere(self) -> list[NodeUsage]:
        return [self.on(node) for node in self._used]
