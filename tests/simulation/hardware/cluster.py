"""Simulates a member with GPU types, racks and DRA devices, whose scheduler knows of none of them.

It obeys a pod's gates and required node affinity. Among the nodes that those leave, it follows the
pod's preferences only at times, and otherwise takes the one that is least like its siblings'.
"""

import copy

from tests.simulation.apiserver import ref_of
from tests.simulation.cluster import NODE_GPUS, Cluster
from tests.simulation.hardware.machines import random_machines, slice_spec
from tests.simulation.hardware.needs import DRA, DRIVER, claim_spec
from tests.simulation.specs import GPU, NAMESPACE
from tests.simulation.timeline import Violation

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


def _node_affinity(spec):
    return spec.get("affinity", {}).get("nodeAffinity", {})


def _terms(spec):
    return _node_affinity(spec).get(_REQUIRED, {}).get("nodeSelectorTerms", [])


def _holds(requirement, value):
    found = value in requirement["values"] if requirement.get("values") else value is not None
    return found == {"In": 1, "Exists": 1, "NotIn": 0, "DoesNotExist": 0}[requirement["operator"]]


class HardwareCluster(Cluster):
    def __init__(self, world, name):
        random = world.time.random
        self.machines = {f"{name}-{n}": each for n, each in enumerate(random_machines(random))}
        self.network = random.choice(("labels",) * 4 + ("hypernodes",) * 3 + ("",))
        """What tells its agent of the racks and blocks, if anything does."""
        self._obedience = random.choice((0, 0.7, 1))
        self._claims = {}
        """By the UID of its pod: each allocated claim, its node and its devices."""
        super().__init__(world, name, len(self.machines))
        self._time.log(name, f"has {self.network or 'no network'} and {self.machines}")
        with_devices = {node: each for node, each in self.machines.items() if each.dra}
        if with_devices:
            selector = {"cel": {"expression": f"device.driver == '{DRIVER}'"}}
            self.put(DRA, "DeviceClass", DRIVER, spec={"selectors": [selector]})
        for node, machine in with_devices.items():
            self.put(DRA, "ResourceSlice", node, spec=slice_spec(node, machine, NODE_GPUS))

    def has_devices(self, node):
        return self.machines[node].dra

    def _labels(self, node):
        return super()._labels(node) | self.machines[node].labels(self.network)

    def _free_devices(self, node):
        taken = {each for _, at, devices in self._claims.values() if at == node for each in devices}
        return [name for index in range(NODE_GPUS) if (name := f"d{index}") not in taken]

    def free(self, node):
        if self.has_devices(node) and node not in self.dead:
            return len(self._free_devices(node))
        return super().free(node)

    def _new_pod(self, name, job, task):
        pod = super()._new_pod(name, job, task)
        pod.spec = copy.deepcopy(task["template"]["spec"])
        pod.labels = {"volcano.sh/task-index": str(pod.index)}
        if policy := task.get("partitionPolicy"):
            pod.labels["volcano.sh/partition-id"] = str(pod.index // policy["partitionSize"])
        return pod

    def pod_patched(self, obj):
        """The API server lets a gated pod lose gates and gain requirements, and nothing else."""
        [pod] = [pod for pod in self.pods if pod.uid == obj["metadata"]["uid"]]
        old, new = _terms(pod.spec), _terms(obj["spec"])
        narrowed = len(old) == len(new) and all(
            after.get(field, [])[: len(own)] == own
            for before, after in zip(old, new, strict=False)
            for field, own in before.items()
        )
        if not (pod.spec.get("schedulingGates") and (narrowed or not old)):
            raise Violation(6, f"the agent of {self.name} patched {pod.name} as no server allows")
        self._time.count("action: gate lifted", self.name, pod.name)
        pod.spec, pod.labels = obj["spec"], obj["metadata"]["labels"]
        self._publish_pod(pod)
        self._volcano.within(0.1)

    def _selects(self, term, node):
        labels = self._labels(node)
        found = [_holds(each, labels.get(each["key"])) for each in term.get("matchExpressions", ())]
        found += [_holds(each, node) for each in term.get("matchFields", ())]
        return bool(found) and all(found)

    def _allows(self, pod, node):
        spec = pod.spec
        if spec.get("schedulingGates") or self.has_devices(node) != ("resourceClaims" in spec):
            return False
        for claim in spec.get("resourceClaims", ()):
            name = claim["resourceClaimTemplateName"]
            if not any(ref.name == name for ref in self.api.objects):
                return False
        return not _terms(spec) or any(self._selects(term, node) for term in _terms(spec))

    def _is_hinted(self, pod, node):
        terms = _node_affinity(pod.spec).get(_PREFERRED, ())
        return any(self._selects(term["preference"], node) for term in terms)

    def _bind(self, pods, minimum, pod_spec):
        unbound = [pod for pod in pods if not pod.node]
        free = {node: self.free(node) for node in self.nodes} if unbound else {}
        chosen = {}
        for pod in unbound:
            if fitting := [n for n in free if free[n] >= pod.gpus and self._allows(pod, n)]:
                siblings = [*(other.node for other in pods if other.node), *chosen.values()]
                chosen[pod] = self._choose(pod, fitting, siblings, free)
                free[chosen[pod]] -= pod.gpus
        if not chosen or len(pods) - len(unbound) + len(chosen) < minimum:
            return
        for pod, node in chosen.items():
            pod.node, pod.astray = node, not self._is_hinted(pod, node)
            self._publish_pod(pod)
            self._world.oracle.pod_bound(pod)
        self._time.after(0.2, 1, self._start, list(chosen))

    def _choose(self, pod, fitting, siblings, free):
        hinted = [node for node in fitting if self._is_hinted(pod, node)]
        if hinted and self._time.chance(self._obedience):
            return max(hinted, key=free.get)

        def likeness(node):
            own, others = self.machines[node], map(self.machines.get, siblings)
            alike = sum(a == b for other in others for a, b in zip(own[:3], other[:3], strict=True))
            return alike, node in hinted, self._time.random.random()

        return min(fitting, key=likeness)

    def _publish_pod(self, pod):
        """A pod's claim is allocated before it is bound, and deleted a moment after its end."""
        if pod.phase in ("Succeeded", "Failed"):
            self._time.after(0, 0.3, self._release, pod)
        elif pod.node and self.has_devices(pod.node) and pod.uid not in self._claims:
            self._allocate(pod)
        super()._publish_pod(pod)

    def _pod_spec(self, pod):
        if pod.job:
            return pod.spec | {"nodeName": pod.node}
        limits = {} if self.has_devices(pod.node) else {GPU: str(pod.gpus)}
        container = {"name": "main", "resources": {"limits": limits}}
        return {"nodeName": pod.node, "containers": [container]}

    def remove_pod(self, pod):
        super().remove_pod(pod)
        self._time.after(0, 0.3, self._release, pod)

    def _allocate(self, pod):
        devices = self._free_devices(pod.node)[: pod.gpus]
        results = [
            {"request": "gpus", "driver": DRIVER, "pool": pod.node, "device": name}
            for name in devices
        ]
        owner = {"kind": "Pod", "name": pod.name, "uid": pod.uid}
        status = {"allocation": {"devices": {"results": results}}, "reservedFor": [owner]}
        metadata = {"namespace": NAMESPACE, "ownerReferences": [owner]}
        spec = claim_spec(pod.gpus)
        claim = self.put(DRA, "ResourceClaim", pod.uid, metadata, spec=spec, status=status)
        self._claims[pod.uid] = ref_of(claim), pod.node, devices

    def _release(self, pod):
        if claim := self._claims.pop(pod.uid, None):
            self.api.remove(claim[0])
            self._volcano.within(0.1)
