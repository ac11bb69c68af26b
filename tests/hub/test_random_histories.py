"""Runs seeded random histories. An oracle checks the hub's promises after every write.

`HYPERFED_SEEDS=1000` runs more of them.
"""

import os
import random
from collections import Counter

import pytest

from hyperfed_hub.model.records import Stage
from hyperfed_hub.model.reports import AttemptId
from tests.hub import builders as b
from tests.hub.world import World

QUOTA = 24
NAMES = ("p", "q", "r", "s")


def gpus_of(child):
    """For each task: its pods, and the GPUs of one. Read from the manifest, not the hub's model."""
    return [
        (t["replicas"], int(t["template"]["spec"]["containers"][0]["resources"]["limits"][b.GPU]))
        for t in child.template.spec["tasks"]
    ]


def total_gpus(child):
    return sum(pods * gpus for pods, gpus in gpus_of(child))


class Oracle:
    def __init__(self, world):
        self.world = world
        world.on_change = self.after_write

    def after_write(self, uid, before, after):
        old, new = (record.children if record else {} for record in (before, after))
        started = [c for k, c in new.items() if c.placed and not (k in old and old[k].placed)]
        grown = [c for k, c in new.items() if k in old and c.placed and c not in started]
        grown = [c for c in grown if total_gpus(c) > total_gpus(old[c.key])]
        for key, child in old.items():
            if child.end and key in new:
                assert (new[key].end, new[key].attempt) == (child.end, child.attempt)
        if before and before.outcome and after:
            assert after.outcome == before.outcome
        if after and after.outcome:
            assert not any(child.placed for child in new.values())
        self.check_quota()
        for child in (*started, *grown):
            self.check_cluster(child.cluster)
        for child in started:
            self.check_nodes(child)
            assert not self.world.state.catalog.clusters[child.cluster].cordoned
        if started:
            self.check_gang(uid, new.values())

    def placed(self):
        records = self.world.records.items()
        return [(uid, c) for uid, record in records for c in record.children.values() if c.placed]

    def check_quota(self):
        limited = [c for _, c in self.placed() if c.template.queue == "small"]
        assert sum(map(total_gpus, limited)) <= QUOTA

    def unbound(self, cluster):
        """Each child there, with the GPUs that it was promised and isn't reported to use."""
        reports = self.world.state.members[cluster].children
        for uid, child in self.placed():
            # After its start-timeout, a child with nowhere else to go is promised nothing.
            if child.cluster == cluster and not child.lapsed:
                report = reports.get(AttemptId(uid, child.key, child.attempt))
                done = [t.bound + t.succeeded + t.failed for t in report.tasks] if report else []
                tasks = zip(gpus_of(child), done or [0] * len(gpus_of(child)), strict=True)
                yield child, sum(max(pods - n, 0) * gpus for (pods, gpus), n in tasks)

    def free(self, cluster):
        member = self.world.state.members[cluster]
        return {
            name: max(node.allocatable[b.GPU] - member.usage[name].get(b.GPU, 0), 0) // 1000
            for name, node in member.nodes.items()
        }

    def check_cluster(self, cluster):
        """Only while nothing has taken room that was promised."""
        if not self.world.crowded:
            assert sum(n for _, n in self.unbound(cluster)) <= sum(self.free(cluster).values())

    def check_nodes(self, child):
        promised = Counter()
        for other, unbound in self.unbound(child.cluster):
            fresh = unbound == total_gpus(other) and not other.revision and not other.ran
            if other == child or (fresh and not self.world.crowded):
                for (pods, gpus), hosts in zip(gpus_of(other), other.hosts, strict=True):
                    assert sum(hosts.values()) == pods
                    promised.update({host: count * gpus for host, count in hosts.items()})
        free = self.free(child.cluster)
        assert all(promised[host] <= free[host] for hosts in child.hosts for host in hosts)

    def check_gang(self, uid, children):
        [obj] = [o for o, _ in self.world.objects.values() if o["metadata"]["uid"] == uid]
        if obj["kind"] != "HyperJob":
            assert all(child.stage is not Stage.WAITING for child in children)
            return
        whole = 0
        for group in obj["spec"]["replicatedJobs"]:
            own = [c.stage is not Stage.WAITING for c in children if c.group == group["name"]]
            is_auto = group.get("splitPolicy") == {"mode": "auto"}
            whole += bool(own and all(own)) if is_auto else sum(own)
        every = sum(group["replicas"] for group in obj["spec"]["replicatedJobs"])
        assert whole >= obj["spec"].get("minAvailable", every)

    def after_step(self):
        live = Counter()
        for member in self.world.members.values():
            assert len(set(member.created)) == len(member.created)
            live.update(id_[:2] for id_, job in member.jobs.items() if not job.end)
        assert max(live.values(), default=0) <= 1

    def at_rest(self):
        world = self.world
        writes = world.writes
        world.restart()
        world.settle()
        world.wait(1)
        assert world.writes == writes
        wanted = {(uid, c.key, c.attempt) for uid, c in self.placed()}
        members = world.members.values()
        assert wanted == {id_ for m in members for id_, job in m.jobs.items() if not job.end}
        assert world.records.keys() <= world.state.workloads.keys()
        for workload in world.state.workloads.values():
            status, why = world.status(workload.name), world.why(workload.name)
            assert len(status.get("conditions", ())) == bool(world.placement(workload.name).outcome)
            assert why or status["phase"] != "Pending"
            assert not why or why["message"] != "is about to be placed"


class History:
    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        sizes = {name: rng.randint(1, 3) for name in "abc"[: rng.randint(2, 3)]}
        fleet = {
            name: [b.node(rng.choice((4, 8, 8))) for _ in range(n)] for name, n in sizes.items()
        }
        copies = {"replicaSchedulingType": "Duplicated"} if seed % 4 else None
        scheduling = rng.choice((b.AGGREGATED, b.DYNAMIC, b.weighted(a=2, b=1), copies))
        self.world = World(
            b.queue("small", QUOTA),
            b.priority_class("high", 10),
            b.policy(
                selector=b.selecting(name="p"),
                **({"replicaScheduling": scheduling} if scheduling else {}),
            ),
            **fleet,
        )
        self.world.crowded = False
        self.oracle, self.specs = Oracle(self.world), {}

    def cluster(self):
        return self.random.choice(list(self.world.members))

    def submit(self):
        rng, name = self.random, self.random.choice(NAMES)
        if name in self.specs:
            return self.edit(name)
        self.specs[name] = {
            "modes": []
            if name == "p"
            else rng.choices((None, "static", "auto"), k=rng.randint(0, 2)),
            "children": rng.randint(1, 3),
            "pods": rng.randint(1, 6),
            "gpus": rng.choice((1, 2, 4, 8)),
            "queue": rng.choice(("default", "small")),
            "high": rng.random() < 0.3,
            "partial": rng.random() < 0.3,
            "domains": rng.choice((None, None, 1, 2)),
            "ttl": rng.choice((None, 0, 100)),
            "suspend": False,
        }
        return self.world.put(self.manifest(name))

    def edit(self, name):
        rng, spec = self.random, self.specs[name]
        if not self.world.placement(name).outcome:
            edits = {
                "pods": rng.randint(1, 6),
                "children": rng.randint(1, 3),
                "gpus": rng.choice((1, 2, 4, 8)),
                "high": not spec["high"],
                "suspend": not spec["suspend"],
                "modes": rng.choices((None, "static", "auto"), k=len(spec["modes"])),
            }
            field = rng.choice([*edits, "pods", "pods"])
            spec[field] = edits[field]
            self.world.put(self.manifest(name))

    def manifest(self, name):
        spec = self.specs[name]
        own = {"queue": spec["queue"]} | ({"priorityClassName": "high"} if spec["high"] else {})
        own |= {} if spec["ttl"] is None else {"ttlSecondsAfterFinished": spec["ttl"]}
        obj = b.job(name, spec["pods"], spec["gpus"], **own)
        if spec["modes"]:
            groups = []
            for index, mode in enumerate(spec["modes"]):
                children = 1 if mode == "auto" else spec["children"]
                pods = max(spec["pods"], children) if mode else 1 + spec["pods"] // 4
                groups.append(b.part(f"g{index}", children, pods, spec["gpus"], mode, spec=own))
            fields = {"maxDomains": spec["domains"]} if spec["domains"] else {}
            if spec["partial"]:
                fields["minAvailable"] = max(sum(group["replicas"] for group in groups) - 1, 1)
            obj = b.hyperjob(*groups, name=name, **fields)
        return b.annotated(obj, suspend=str(spec["suspend"]).lower())

    def delete(self):
        if self.specs.pop(name := self.random.choice(NAMES), None):
            self.world.remove(name)

    def in_member(self):
        member = self.world.members[self.cluster()]
        if member.jobs:
            id_ = self.random.choice(list(member.jobs))
            if self.random.random() < 0.3:
                # Its successor is promised the old nodes, which others may have taken meanwhile.
                self.world.crowded = True
                member.delete(id_)
            elif not member.jobs[id_].end:
                member.finish(id_, self.random.choice(("Completed", "Completed", "Failed")))

    def mood(self):
        member, rng = self.world.members[self.cluster()], self.random
        member.refusal = "no" if rng.random() < 0.3 else ""
        member.binds, member.removes, member.speaks = (rng.random() < 0.7 for _ in range(3))

    def tenants(self):
        member = self.world.members[self.cluster()]
        name = self.random.choice(list(member.nodes))
        member.tenants.pop(name, None)
        free = member.nodes[name].allocatable[b.GPU] - member.usage()[name][b.GPU]
        member.tenants[name] = {b.GPU: self.random.choice((0, free))}
        self.world.crowded |= bool(self.oracle.placed())

    def operate(self):
        spec = self.random.choice(({}, {}, {"unschedulable": True}, {"draining": True}))
        self.world.put(b.manifest(b.registry.CLUSTER, self.cluster(), spec=spec))

    def link(self):
        name = self.cluster()
        if self.random.random() < 0.4:
            self.world.disconnect(name)
        else:
            self.world.members[name].online = True

    def crash(self):
        self.world.decide(keep=self.random.randint(0, 3))
        self.world.restart()

    def tick(self):
        self.world.now += self.random.choice((1, 100, 700))

    def step(self):
        rng, world = self.random, self.world
        events = {self.submit: 10, self.in_member: 4, self.tick: 2, self.mood: 2, self.tenants: 0.5}
        events |= dict.fromkeys((self.delete, self.operate, self.link, self.crash), 1)
        rng.choices(list(events), list(events.values()))[0]()
        for _ in range(rng.randint(0, 3)):
            world.decide()
            assert not world.decide()
            for name in world.members:
                if rng.random() < 0.8:
                    world.exchange(name)
                    self.oracle.after_step()
        if rng.random() < 0.2:
            world.decide()
            for name in self.specs:
                assert world.status(name)["phase"] != "Completed" or not world.why(name)

    def heal(self):
        for name, member in self.world.members.items():
            member.refusal = ""
            member.online = member.binds = member.removes = member.speaks = True
            self.world.put(b.manifest(b.registry.CLUSTER, name))
        self.world.settle()


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(seed, marks=[pytest.mark.variant] * (seed >= 20))
        for seed in range(int(os.environ.get("HYPERFED_SEEDS", "60")))
    ],
)
def test_promises_hold_through_any_history(seed):
    history = History(seed)
    for _ in range(60):
        history.step()
    history.heal()
    history.oracle.at_rest()

    world = history.world
    for name in history.specs:
        world.remove(name)
    world.settle()
    assert not world.records
    assert not world.state.quota.used
    assert not any(member.jobs for member in world.members.values())
    assert not any(member.assumed or member.leaving for member in world.state.members.values())
