"""Draws a few nodes with devices, and a job with claims that just fits them or just doesn't."""

import random
import re
from dataclasses import replace
from itertools import chain

from hyperfed.pods import PREFERRED, REQUIRED
from hyperfed_hub.status.explain import NOT_SURE
from tests.hub import builders as b
from tests.hub import devices as d
from tests.hub.devices import GPU, MIG, NIC, NVIDIA
from tests.sandbox.claims.model import ALL, Choice, Claim, Device, Model, Node, Selector, Task

LABEL = "example.com/case"
BOUND, PENDING, UNSURE = "fits", "doesn't fit", "might not be bound"
BY_ORDER = "refused: depends on the scheduler's order"
BY_DEVICE_ORDER = "refused: depends on the order of a slice's devices"
ERRATIC = "refused: meets a fault of the scheduler with All"
GAVE_UP = "refused: the hub's search came to its limit"
FAULTY = "refused: the scheduler aborts if it comes to a certain device"

_MOST_PODS = 8
_PRODUCTS = [
    (d.H100, 80, (9, 0, 0)),
    (d.H100, 94, (9, 0, 0)),
    (d.A100, 40, (8, 0, 0)),
    ("NVIDIA L4", 24, (8, 9, 0)),
]
_PRODUCT, _CC, _PARENT = (f"{NVIDIA}/{n}" for n in ("productName", "capability", "parentUUID"))
_NUMA, _ROOT = "example.com/numa", "resource.kubernetes.io/pcieRoot"
_MEMORY, _COMMON = f"device.capacity['{NVIDIA}'].memory", "device.attributes['example.com']"


def _on(name, passes, expression):
    name = name if "/" in name else f"{NVIDIA}/{name}"
    return Selector(expression, lambda device: passes(device.attributes[name]))


def _of_type(word):
    expression = f"device.driver == '{NVIDIA}' && {GPU}.type == '{word}'"
    return Selector(expression, lambda x: x.attributes.get(f"{NVIDIA}/type") == word)


_LARGE = Selector(f"{_MEMORY}.compareTo(quantity('40Gi')) >= 0", lambda x: x.memory >= 40)
_RECENT = _on(_CC, lambda v: v > (8, 0, 0), f"{GPU}.capability.isGreaterThan(semver('8.0.0'))")
_EARLY = _on("index", lambda n: n < 4, f"{GPU}.index < 4")
_FOR_ANY = [
    Selector(f"{_COMMON}.?numa.orValue(0) == 0", lambda x: not x.attributes.get(_NUMA)),
    Selector(f"has({_COMMON}.numa) && {_COMMON}.numa > 0", lambda x: x.attributes.get(_NUMA)),
    Selector("'example.com' in device.attributes", lambda x: _NUMA in x.attributes),
    Selector("!has(device.attributes['other.example.com'].name)", lambda _: True),
    _on(_NUMA, lambda n: n == 0, f"{_COMMON}.numa == 0"),
]
_FOR_GPUS = [
    _LARGE,
    _RECENT,
    _EARLY,
    Selector(f"{_MEMORY}.isLessThan(quantity('86G'))", lambda x: x.memory << 30 < 86e9),
    Selector(f"{_MEMORY} == quantity('81920Mi')", lambda x: x.memory == 80),
    _on(_CC, lambda v: v[0] == 8, f"cel.bind(gpu, {GPU}, gpu.capability.major() == 8)"),
    _on(_PRODUCT, d.H100.__eq__, f"{GPU}.productName == '{d.H100}'"),
    _on(_PRODUCT, d.H100.__ne__, f"{GPU}.productName.lowerAscii().matches('a100|l4')"),
    _on("uuid", lambda text: text < "GPU-a", f"{GPU}.uuid < 'GPU-a'"),
    _on("index", lambda n: n not in (1, 2), f"!({GPU}.index in [1, 2])"),
    _on("profile", "1g.10gb".__eq__, f"{GPU}.profile == '1g.10gb'"),
]
_FOR_NICS = [_on(f"{NIC}/rdma", bool, f"device.attributes['{NIC}'].rdma")]

CLASSES = {
    NVIDIA: [_of_type("gpu")],
    MIG: [_of_type("mig")],
    NIC: [Selector(f"device.driver == '{NIC}'", lambda x: x.driver == NIC)],
    "any.example.com": [Selector(f"device.driver != '{NIC}'", lambda x: x.driver != NIC)],
    "large.example.com": [_of_type("gpu"), _LARGE, _RECENT],
    "early.example.com": [_of_type("gpu"), _EARLY],
}
_CLASS_WEIGHTS = dict(zip([*CLASSES, "absent.example.com"], [40, 12, 14, 8, 8, 5, 1], strict=True))


def class_objects():
    return [
        d.device_class(name, "", selectors=[{"cel": {"expression": s.expression}} for s in own])
        for name, own in CLASSES.items()
    ]


class Case:
    def __init__(self, seed):
        self.seed, self.name, self._chance = seed, f"case-{seed}", random.Random(seed)
        while not self._draw():
            pass

    def _draw(self):
        """Pods are added until one stays pending in the model. Half of the cases keep that one."""
        chance = self._chance
        self.nodes = [self._node(f"{self.name}-{n}") for n in range(chance.randint(1, 3))]
        claims = [self._claim(f"{self.name}-{n}") for n in range(3)]
        tasks = [
            Task(0, chance.choice([1, 1, 2, 3]), tuple(chance.sample(claims, count)))
            for count in [
                chance.choice([1, 1, 2]),
                chance.choice([0, 1, 1, 2]),
                chance.randint(0, 1),
            ]
        ][: chance.choice([1, 1, 2, 2, 3])]
        self.model = Model(self.nodes, CLASSES)
        state = self.model.start(tasks)
        for count in range(_MOST_PODS):
            task = tasks[count] if count < len(tasks) else chance.choice(tasks)
            if not (moves := self.model.moves(task, state)[0]):
                task.pods += self.seed % 2
                break
            task.pods, state = task.pods + 1, chance.choice(moves)[1]
        self.tasks = [task for task in tasks if task.pods]
        self.claims = list(dict.fromkeys(c for task in self.tasks for c in task.claims))
        # A job of which not even one pod fits is the easiest to draw, and says the least.
        return self.tasks and (count >= len(tasks) or chance.random() < 0.15)

    def _node(self, name):
        chance, gpus, nics = self._chance, [], []
        has_numa = chance.random() < 0.85

        def place(position):
            numa = {_NUMA: position // 2 % 2} if has_numa else {}
            return numa | {_ROOT: f"pci0000:{position // 2}0"}

        def add(memory, position, **own):
            own |= {"index": len(gpus), "uuid": f"GPU-{chance.getrandbits(32):08x}"}
            attributes = {f"{NVIDIA}/{key}": value for key, value in own.items()} | place(position)
            gpus.append(Device(NVIDIA, f"gpu-{len(gpus)}", attributes, memory))

        for product, memory, version in chance.choices(_PRODUCTS, k=chance.choice([1, 2, 2])):
            for _ in range(chance.randint(1, 4)):
                add(memory, len(gpus), type="gpu", productName=product, capability=version)
        for parent in range(chance.choice([0, 0, 1, 2])):
            cut = {"productName": d.H100, "capability": (9, 0, 0), "parentUUID": f"{name}-{parent}"}
            for profile, memory in chance.choices([("1g.10gb", 10), ("3g.40gb", 40)], k=2):
                add(memory, 2 * parent, type="mig", profile=profile, **cut)
        for n in range(chance.choice([0, 2, 2, 3])):
            nics.append(
                Device(NIC, f"nic-{n}", {f"{NIC}/rdma": chance.random() < 0.7} | place(2 * n))
            )
        if chance.random() < 0.2:
            chance.shuffle(gpus)
        busy = chance.choice([0, 0, 0.2, 0.5])
        for device in gpus + nics:
            device.used = chance.random() < busy
        cut = chance.randrange(len(gpus)) if chance.random() < 0.25 else 0
        slices = [each for each in (gpus[:cut], gpus[cut:], nics) if each]
        return Node(name, chance.choice([4, 6, 16, 16]), chance.choice([0, 0, 1, 3]), slices)

    def _choice(self):
        chance = self._chance
        [name] = chance.choices(list(_CLASS_WEIGHTS), list(_CLASS_WEIGHTS.values()))
        pool = _FOR_ANY + (_FOR_NICS if name == NIC else _FOR_GPUS)
        selectors = chance.sample(pool, chance.choice([0, 0, 0, 1, 1, 2]))
        return Choice(name, chance.choice([1, 1, 1, 1, 2, 2, 3, ALL]), tuple(selectors))

    def _claim(self, name):
        chance = self._chance
        requests = [
            [self._choice() for _ in range(chance.choice([1, 1, 1, 2, 3]))]
            for _ in range(chance.choice([1, 1, 2, 2, 3]))
        ]
        claim, every = Claim(name, requests, shared=chance.random() < 0.15), range(len(requests))
        attributes = [_NUMA, _NUMA, _ROOT, _PRODUCT, _CC, _PARENT, f"{NVIDIA}/uuid"]
        for attribute in chance.sample(attributes, chance.choice([0, 0, 0, 1, 1, 2])):
            some = sorted(chance.sample(every, chance.randint(1, len(every))))
            claim.constraints.append((attribute, tuple(chance.choice([every, some]))))
        node = chance.choice(self.nodes)
        device = chance.choice(node.slices[0])
        if claim.shared and not device.used and chance.random() < 0.4:
            device.used = True
            only = [[Choice("any.example.com", 1, ())]]
            return Claim(name, only, shared=True, allocated=(node, device))
        return claim

    def job(self):
        named, tasks = {claim: _claim_object(claim) for claim in self.claims}, []
        for n, task in enumerate(self.tasks):
            pod = d.pod_with(*map(named.get, task.claims), requests={"cpu": task.cpu})
            pod["nodeSelector"] = {LABEL: self.name}
            tasks.append(b.task(f"t{n}", replicas=task.pods, pod=pod))
        return b.vcjob(*tasks, name=self.name)

    def device_objects(self):
        """The slices, other tenants' claims, and the job's claims and templates."""
        own = {claim.allocated[1] for claim in self.claims if claim.allocated}
        for node in self.nodes:
            for n, devices in enumerate(node.slices):
                in_pool = sum(each[0].driver == devices[0].driver for each in node.slices)
                yield _slice(node, n, devices, generation=2, resourceSliceCount=in_pool)
            if self.seed % 5 == 0:
                stale = [replace(device, name=f"old-{device.name}") for device in node.slices[0]]
                yield _slice(node, "old", stale, generation=1, resourceSliceCount=1)
            if used := [device for device in node.devices if device.used and device not in own]:
                tenant = d.claim(d.choice(len(used)), name=f"tenant-{node.name}")
                yield tenant | {"status": _allocated(node, used)}
        yield from map(_claim_object, self.claims)

    def pod_order(self):
        """The position of each pod's task, in an order in which they could be created."""
        order = [n for n, task in enumerate(self.tasks) for _ in range(task.pods)]
        return random.Random(self.seed).sample(order, len(order))

    def judge(self, planned):
        """Name the cause of the hub's answer, or fail if the model contradicts it."""
        model, tasks = Model(self.nodes, CLASSES), self.tasks
        if planned.placed:
            sent = pod_specs(planned.children[0][1])
            hinted, required = zip(*map(_affinity, sent), strict=True)
            safe = not model.can_end(tasks, bound=False, hinted=hinted, required=required)
            assert safe, "the hub placed it, but a pod can stay pending"
            return BOUND
        if not model.can_end(tasks, bound=True):
            return ERRATIC if model.erratic else PENDING
        assert said(planned) == UNSURE, "the hub says that it can't fit, but some order binds it"
        if model.can_end(tasks, bound=False) or model.erratic:
            return ERRATIC if model.erratic else BY_ORDER
        if model.has_faulty_claim(tasks):
            return FAULTY
        if re.search("bounded search|too many combinations", str(planned.explanation)):
            return GAVE_UP
        chance = random.Random(self.seed)
        for _ in range(100):
            nodes = [
                replace(node, slices=[chance.sample(each, len(each)) for each in node.slices])
                for node in self.nodes
            ]
            if Model(nodes, CLASSES).can_end(tasks, bound=False):
                return BY_DEVICE_ORDER
        raise AssertionError("the hub refused it, but it is bound in every order")


def said(planned):
    """Name the hub's answer by its own words."""
    if planned.placed:
        return BOUND
    return UNSURE if planned.explanation.message.startswith(NOT_SURE) else PENDING


def pod_specs(job):
    return [task["template"]["spec"] for task in job["spec"]["tasks"]]


def _affinity(pod):
    def hosts(terms):
        return set(chain(*(e["values"] for term in terms for e in term["matchExpressions"])))

    nodes = pod["affinity"]["nodeAffinity"]
    required = nodes.get(REQUIRED, {}).get("nodeSelectorTerms", ())
    return hosts(term["preference"] for term in nodes[PREFERRED]), hosts(required)


def _slice(node, suffix, devices, **pool):
    def typed(value):
        if isinstance(value, tuple):
            return {"version": ".".join(map(str, value))}
        return {{bool: "bool", int: "int", str: "string"}[type(value)]: value}

    driver = devices[0].driver
    listed = [
        {
            "name": device.name,
            "attributes": {
                name.removeprefix(f"{driver}/"): typed(value)
                for name, value in device.attributes.items()
            },
            "capacity": {"memory": {"value": f"{device.memory}Gi"}} if device.memory else {},
        }
        for device in devices
    ]
    obj = d.resource_slice(node.name, [], driver, pool={"name": node.name, **pool})
    obj["spec"]["devices"], obj["metadata"]["name"] = listed, f"{node.name}-{suffix}"
    return obj


def _allocated(node, devices):
    status = d.allocated(node.name)["status"]
    status["allocation"]["devices"]["results"] = [
        {"request": "r0", "driver": device.driver, "pool": node.name, "device": device.name}
        for device in devices
    ]
    return status


def _claim_object(claim):
    requests = [
        [d.choice(c.count, *(s.expression for s in c.selectors), of=c.device_class) for c in each]
        for each in claim.requests
    ]
    build = d.claim if claim.shared else d.template
    obj = build(*(each if each[1:] else each[0] for each in requests), name=claim.name)
    obj["spec"].get("spec", obj["spec"])["devices"]["constraints"] = [
        {"matchAttribute": attribute}
        | ({"requests": [f"r{n}" for n in some]} if len(some) < len(requests) else {})
        for attribute, some in claim.constraints
    ]
    if not claim.allocated:
        return obj
    # The scheduler takes the devices from a pod's claim that nothing uses. Other claims get no such
    # user, since the claim controller retries each for ever, which delays its other work.
    user = {"apiGroup": "example.com", "resource": "tenants", "name": "other", "uid": "other"}
    status = _allocated(claim.allocated[0], claim.allocated[1:])
    return obj | {"status": status | {"reservedFor": [user]}}
