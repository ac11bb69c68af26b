"""Builds DRA objects, and a world whose members have devices."""

from collections import Counter
from dataclasses import replace

from hyperfed import features
from hyperfed.dra.claims import content_of
from hyperfed.dra.identity import identity_selectors
from hyperfed.dra.inventory import LAYOUT, PREFIX
from hyperfed.kinds.podsets import Ref
from hyperfed.quantity import UNIT
from hyperfed_hub.dryrun.fleet_devices import add_devices
from hyperfed_hub.model.reports import Report
from tests.hub import builders as b
from tests.hub.world import FakeMember, World

API = "resource.k8s.io/v1"
NVIDIA, NIC, MIG = "gpu.nvidia.com", "nic.example.com", "mig.nvidia.com"
H100, A100 = "NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-40GB"
GPU = f"device.attributes['{NVIDIA}']"


def _object(kind, name, spec, **metadata):
    return {"apiVersion": API, "kind": kind, "metadata": {"name": name, **metadata}, "spec": spec}


def _selectors(expressions):
    return [{"cel": {"expression": text}} for text in expressions]


def device_class(name, expression, **spec):
    return _object("DeviceClass", name, {"selectors": _selectors([expression]), **spec})


def classes(**spec):
    return [
        device_class(NVIDIA, f"device.driver == '{NVIDIA}' && {GPU}.type == 'gpu'", **spec),
        device_class(MIG, f"device.driver == '{NVIDIA}' && {GPU}.type == 'mig'"),
        device_class(NIC, f"device.driver == '{NIC}'"),
    ]


def device(fields=None, **attributes):
    types = {bool: "bool", int: "int", str: "string"}
    typed = {name: {types[type(value)]: value} for name, value in attributes.items()}
    return {"attributes": typed, **(fields or {})}


def gpus(count=8, product=H100, fields=None, **attributes):
    return [device(fields, **{"type": "gpu", "productName": product} | attributes)] * count


def resource_slice(node, devices, driver=NVIDIA, **spec):
    """Devices are named by their position, and have that as `index` and in their `uuid`."""
    listed = []
    for index, each in enumerate(devices):
        own = device(index=index, uuid=f"{node}-{index}")["attributes"] | each["attributes"]
        listed.append(each | {"name": f"d{index}", "attributes": own})
    pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
    where = {} if spec.keys() & {"allNodes", "nodeSelector"} else {"nodeName": node}
    fields = {"driver": driver, "pool": pool, "devices": listed, **where, **spec}
    return _object("ResourceSlice", f"{node}-{driver}", fields)


def choice(count=1, *expressions, of=NVIDIA, **fields):
    amount = {"allocationMode": "All"} if count == "All" else {"count": count}
    return {"deviceClassName": of, "selectors": _selectors(expressions), **amount, **fields}


def _devices(requests, match):
    named = [
        {"name": f"r{i}", "firstAvailable": [{"name": f"c{j}"} | c for j, c in enumerate(each)]}
        if isinstance(each, list)
        else {"name": f"r{i}", "exactly": each}
        for i, each in enumerate(requests)
    ]
    return {"devices": {"requests": named, "constraints": [{"matchAttribute": m} for m in match]}}


def template(*requests, name="gpus", match=()):
    """A list among `requests` is a `firstAvailable`."""
    spec = {"spec": _devices(requests, match)}
    return _object("ResourceClaimTemplate", name, spec, namespace="default")


def claim(*requests, name="shared", match=()):
    return _object("ResourceClaim", name, _devices(requests, match), namespace="default")


def allocated(node, *indexes, driver=NVIDIA, name="", **fields):
    results = [
        {"request": "r0", "driver": driver, "pool": node, "device": f"d{index}", **fields}
        for index in indexes
    ]
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    allocation = {"devices": {"results": results}, "nodeSelector": {"nodeSelectorTerms": [term]}}
    own = claim(choice(len(indexes), of=driver), name=name or f"on-{node}-{driver}")
    return own | {"status": {"allocation": allocation}}


def pod_with(*claims, requests=None):
    """A pod spec's part that names these claims and templates."""
    fields = {"ResourceClaim": "resourceClaimName"}
    named = [
        {"name": f"c{i}", fields.get(c["kind"], "resourceClaimTemplateName"): c["metadata"]["name"]}
        for i, c in enumerate(claims)
    ]
    pod = b.asking(requests or {"cpu": 1}, resourceClaims=named)
    pod["containers"][0]["resources"]["claims"] = [{"name": each["name"]} for each in named]
    return pod


class DeviceMember(FakeMember):
    """Its pods get their `takes` of the first group of a node's devices."""

    def __init__(self, name, count):
        super().__init__(name, [b.node(gpus=0)] * count)
        self.plain, self.contents, self.sent_contents, self.takes = dict(self.nodes), {}, {}, 0
        kinds = frozenset({f"{API}/ResourceClaim", f"{API}/ResourceClaimTemplate"})
        kinds |= {"resource.nvidia.com/v1beta1/ComputeDomain"}
        self.info = replace(self.info, features=features.ALL, dependency_kinds=kinds)

    def publish(self, *objects):
        report = Report(nodes=dict(self.plain))
        named = [obj for obj in objects if obj["kind"].startswith("ResourceClaim")]
        add_devices(report, objects, identity_selectors(named))
        own = {Ref(o["kind"], "default", o["metadata"]["name"]): content_of(o) for o in named}
        self.nodes, self.tenants, self.contents = report.nodes, report.usage, report.contents | own
        self.fixtures |= dict.fromkeys(self.contents, "")

    def _usage_of(self, job):
        used = super()._usage_of(job)
        for name in (name for names in job.pods.values() for name in names if self.takes):
            groups = (r for r in self.nodes[name].allocatable if r.startswith(PREFIX))
            used[name] += Counter({min(set(groups) - {LAYOUT}): self.takes * UNIT})
        return used

    def report(self):
        report, before = super().report(), self.sent_contents
        self.sent_contents = self.contents
        if before != self.contents:
            report = report or Report()
            report.fixtures |= dict.fromkeys(self.contents, "")
        if report:
            report.contents = {r: c for r, c in self.contents.items() if r in report.fixtures}
        return report


class DeviceWorld(World):
    """Members bind no pod unless they are told what it takes, so the hub's own count stands."""

    def add(self, name, *nodes, more=(), takes=0, **class_fields):
        """Each of `nodes` is a list of NVIDIA's devices."""
        self.members[name] = member = DeviceMember(name, len(nodes))
        member.binds, member.takes = bool(takes), takes
        slices = [resource_slice(f"{name}-{i}", each) for i, each in enumerate(nodes) if each]
        member.base = [*classes(**class_fields), *slices]
        member.publish(*member.base, *more)
        self.configure(name)
        return self

    def hosts(self, name="job"):
        """How many pods the hub has put on each node."""
        children = self.placement(name).children.values()
        return dict(sum((Counter(hosts) for c in children for hosts in c.hosts), Counter()))

    def reason(self, name="job", cluster="a"):
        return self.reasons(name)[cluster][0]

    def charge(self, resource=b.GPU):
        return self.state.quota.use_of("default")[resource] / UNIT
