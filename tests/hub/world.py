"""Runs a hub and its members in memory, in virtual time. Every record passes through the codec."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

from hyperfed import registry
from hyperfed.kinds.batch.progress import NO_PROGRESS, Progress
from hyperfed.kinds.podsets import Ref
from hyperfed.kinds.template import Template
from hyperfed.kinds.workload import read_workload
from hyperfed.manifests import check
from hyperfed.pods import HOSTNAME, amounts, untolerated
from hyperfed_hub.assignments.manifests import Intent, child_claims, child_manifest, orders
from hyperfed_hub.cache.state import FleetState
from hyperfed_hub.model.records import Child
from hyperfed_hub.model.reports import (
    AttemptId,
    ChildReport,
    MemberInfo,
    Presence,
    Report,
    TaskReport,
)
from hyperfed_hub.placement.required_nodes import with_node_affinity
from hyperfed_hub.policy.catalog import ref_of
from hyperfed_hub.scheduler.scheduler import Scheduler
from hyperfed_hub.status.pending_status import PendingStatus
from hyperfed_hub.status.rollup import roll_up
from hyperfed_services.store import format as fmt
from tests.hub.builders import GPU, manifest, node

_CLAIM = "PersistentVolumeClaim"
_INFO = MemberInfo(kinds=frozenset({f"{registry.VCJOB.api_version}/{registry.VCJOB.name}"}))


@dataclass
class Job:
    child: Child
    pods: defaultdict = field(default_factory=lambda: defaultdict(list))
    """The node of each bound pod, by task."""
    end: str = ""
    faulty: int = 0
    """How many pods of each task crash."""
    tasks: dict = field(default_factory=dict)
    """Reports that stand in for those of some tasks."""
    progress: Progress = NO_PROGRESS


class FakeMember:
    """An agent and its cluster. It binds all of a job's missing pods or none."""

    def __init__(self, name, nodes):
        named = {f"{name}-{index}": item for index, item in enumerate(nodes)}
        self.nodes = {
            key: replace(item, name=key, labels={HOSTNAME: key, **item.labels})
            for key, item in named.items()
        }
        self.fixtures = {Ref("Namespace", "", "default"): "", Ref("Queue", "", "default"): ""}
        self.info = _INFO
        self.tenants = {}
        self.jobs, self.journal, self.answers = {}, {}, {}
        self.created, self.finished = [], {}
        self.refusal, self.foreign = "", set()
        self.online = self.binds = self.removes = self.speaks = True
        self.sent = None

    def usage(self):
        used = {name: Counter(self.tenants.get(name, {})) for name in self.nodes}
        for job in self.jobs.values():
            for name, own in self._usage_of(job).items():
                used[name].update(own)
        return used

    def _usage_of(self, job):
        used = defaultdict(Counter)
        for pod_set in job.child.template.pod_sets():
            for name in job.pods[pod_set.name]:
                used[name].update(dict(pod_set.shape.requests))
        return used

    def obey(self, own_orders):
        self.answers = {}
        for order in sorted(own_orders, key=lambda order: order.intent is not Intent.REMOVE):
            id_, child = order.id, order.about
            if order.intent is Intent.REMOVE:
                if self.removes and (job := self.jobs.pop(id_, None)):
                    self.finished[id_] = job.progress
                if order.api_kind == f"v1/{_CLAIM}":
                    self.fixtures.pop(Ref(_CLAIM, order.namespace, child.name), None)
                if id_ not in self.jobs:
                    self.journal.pop(id_, None)
                    self.answers[id_] = ChildReport(
                        id_, Presence.GONE, progress=self.finished.get(id_, NO_PROGRESS)
                    )
            elif id_ in self.jobs:
                self.jobs[id_].child = child
            elif order.intent is Intent.CHECK:
                self.answers[id_] = self._no(id_, child) or ChildReport(id_, Presence.ACCEPTED)
            elif order.intent is Intent.CREATE and id_ not in self.journal:
                self._create(id_, child)
        for job in self.jobs.values() if self.binds else ():
            self._bind(job)

    def _no(self, id_, child):
        if child.name in self.foreign:
            return ChildReport(id_, Presence.NAME_TAKEN, message="someone else's job has the name")
        return self.refusal and ChildReport(id_, Presence.REJECTED, message=self.refusal)

    def _create(self, id_, child):
        if refusal := self._no(id_, child):
            self.journal[id_] = refusal
        elif any(job.child.name == child.name for job in self.jobs.values()):
            self.answers[id_] = ChildReport(id_, Presence.DELAYED, message="the name is in use")
        else:
            self.jobs[id_] = Job(child, progress=child.carried)
            for claim in child_claims(id_.uid, child):
                self.fixtures[Ref(_CLAIM, "default", claim["metadata"]["name"])] = ""
            self.created.append(id_)

    def _bind(self, job):
        pod_sets = job.child.template.pod_sets(job.child.name)
        for name, count, _ in pod_sets:
            del job.pods[name][count:]
        if job.end or all(len(job.pods[name]) == count for name, count, _ in pod_sets):
            return
        used, pods = self.usage(), defaultdict(list)
        pod_sets = with_node_affinity(job.child.template, job.child).pod_sets(job.child.name)
        for position, (task, count, shape) in enumerate(pod_sets):
            pods[task] = own = list(job.pods[task])
            hinted = Counter(job.child.hosts[position] if job.child.hosts else {}) - Counter(own)
            for name in (*hinted.elements(), *(n for n in self.nodes for _ in range(count))):
                apart = shape.tags & shape.avoids and name in own
                if len(own) < count and not apart and self._fits(name, shape, used):
                    own.append(name)
                    used[name].update(dict(shape.requests))
            if len(own) < count:
                return
        job.pods = pods

    def _fits(self, name, shape, used):
        item = self.nodes.get(name)
        return (
            item
            and item.ready
            and not item.unschedulable
            and shape.rules.selects(name, item.labels)
            and not untolerated(item.taints, shape.rules.tolerations)
            and all(used[name][r] + n <= item.allocatable.get(r, 0) for r, n in shape.requests)
        )

    def finish(self, id_, phase="Completed"):
        self.jobs[id_].end = phase
        self.jobs[id_].pods.clear()

    def delete(self, id_):
        """As the member's own user would."""
        last = self._report_on(id_, self.jobs.pop(id_))
        seen = replace(last, presence=Presence.DELETED, usage={})
        self.journal[id_] = seen if self.online else ChildReport(id_, Presence.VANISHED)

    def _report_on(self, id_, job):
        tasks = []
        for name, count, _ in job.child.template.pod_sets():
            bound = len(job.pods[name])
            ended = {"succeeded" if job.end == "Completed" else "failed": count}
            live = {"pending": count - bound, "running": bound, "bound": bound}
            live["faulty"] = min(job.faulty, bound)
            tasks.append(job.tasks.get(name) or TaskReport(name, **(ended if job.end else live)))
        usage = dict(self._usage_of(job))
        phase = job.end or ("Running" if usage else "Pending")
        uid = f"{id_.child}#{id_.attempt}"
        marks = {
            "object": Ref(job.child.template.kind.name, "default", job.child.name),
            "revision": job.child.revision,
            "progress": job.progress,
            "fence_seconds": job.child.fence,
            "gpu_type": job.child.template.gpu_type,
            "gpu_size": job.child.template.size.mark if job.child.template.size else "",
        }
        return ChildReport(
            id_,
            Presence.PRESENT,
            member_uid=uid,
            phase=phase,
            tasks=tuple(tasks),
            usage=usage,
            **marks,
        )

    def report(self):
        """All on a new stream, then what changed. None if nothing did."""
        present = {id_: self._report_on(id_, job) for id_, job in self.jobs.items()}
        children = self.journal | self.answers | present
        parts = dict(self.nodes), self.usage(), children, dict(self.fixtures)
        before, self.sent = self.sent, parts
        if before is None:
            return Report(True, self.info, *map(dict, parts))
        deltas = [
            {key: new.get(key) for key in old | new if old.get(key) != new.get(key)}
            for old, new in zip(before, parts, strict=True)
        ]
        deltas[1] = {name: used for name, used in deltas[1].items() if used is not None}
        return Report(False, None, *deltas) if any(deltas) else None


class World:
    """`World(a=2)` has a cluster `a` of two 8-GPU nodes. A list of nodes does as well."""

    def __init__(self, *objects, **clusters):
        self.now, self.writes = 1000.0, 0
        self.objects, self.uids, self.members, self.statuses = {}, {}, {}, {}
        self.stored, self.templates, self.records = {}, {}, {}
        self.on_change = lambda uid, before, after: None
        self._serial = 0
        self._start()
        for name, nodes in clusters.items():
            self.join(name, nodes)
        self.apply(*objects)

    def _start(self):
        self.state = FleetState()
        self.scheduler = Scheduler(self.state)

    def join(self, name, nodes, labels=None, **spec):
        self.members[name] = FakeMember(name, [node()] * nodes if isinstance(nodes, int) else nodes)
        self.configure(name, labels, **spec)

    def configure(self, name, labels=None, **spec):
        obj = manifest(registry.CLUSTER, name, spec=spec)
        obj["metadata"]["labels"] = labels or {}
        self.apply(obj)

    def checked(self, obj):
        """As the API would store it."""
        obj = check(obj)[0]
        self._serial += 1
        before = self.objects.get(ref_of(obj))
        old = before[0]["metadata"] if before else {"uid": f"{self._serial:04}", "generation": 0}
        obj["metadata"] |= {"uid": old["uid"], "generation": old["generation"] + 1}
        return obj

    def put(self, *objects):
        for obj in map(self.checked, objects):
            ref = ref_of(obj)
            created = self.objects[ref][1] if ref in self.objects else self.now
            self.objects[ref] = obj, created
            self._tell(obj, created)

    def _tell(self, obj, created):
        if registry.kind_of(obj).workload:
            self.uids[obj["metadata"]["name"]] = obj["metadata"]["uid"]
            self.state.put_workload(read_workload(obj, created))
        else:
            self.state.put_object(obj)

    def apply(self, *objects):
        self.put(*objects)
        self.settle()

    def remove(self, name):
        [ref] = [ref for ref in self.objects if ref.name == name]
        obj, _ = self.objects.pop(ref)
        if registry.kind_of(obj).workload:
            self.state.remove_workload(obj["metadata"]["uid"])
        else:
            self.state.remove_object(ref)
            if ref.kind == registry.CLUSTER.name:
                del self.members[name]

    def delete(self, name):
        self.remove(name)
        self.settle()

    def decide(self, keep=None):
        """Store the changes, or only the first `keep`, as a hub that dies meanwhile does."""
        changes = self.scheduler.decide(self.now)[:keep]
        for uid, placement in changes:
            before = self.records.pop(uid, None)
            self.stored.pop(uid, None)
            if placement:
                self.templates |= {t.digest: t.manifest for t in placement.templates()}
                self.stored[uid] = fmt.encode_placement(placement)
                self.records[uid] = self._read(uid)
                assert self.records[uid] == placement
            self.writes += 1
            self.on_change(uid, before, placement)
        return changes

    def _read(self, uid):
        cache = {}

        def template(digest):
            return cache.setdefault(digest, Template(self.templates[digest]))

        return fmt.decode_placement(fmt.decode(self.stored[uid]), template)

    def orders(self, cluster):
        return [
            o for record in self.records.values() for o in orders(record) if o.cluster == cluster
        ]

    def exchange(self, name):
        """One member follows its orders, and reports. Returns whether anything changed."""
        member = self.members[name]
        if not member.online:
            return False
        member.obey(self.orders(name))
        if report := member.speaks and member.report():
            self.state.report(name, report)
        return bool(report)

    def settle(self):
        for _ in range(60):
            if not any([*map(self.exchange, self.members), self.decide()]):
                return
        raise AssertionError("the hub and its members never come to rest")

    def wait(self, seconds):
        self.now += seconds
        self.settle()

    def restart(self):
        self._start()
        for obj, created in self.objects.values():
            self._tell(obj, created)
        for uid in self.stored:
            self.state.set_placement(uid, self._read(uid))
            self.state.touch(uid)
        for member in self.members.values():
            member.sent = None

    def disconnect(self, name):
        self.members[name].online, self.members[name].sent = False, None
        self.state.disconnect(name)

    def reconnect(self, name):
        self.members[name].online = True
        self.settle()

    def occupy(self, cluster, gpus, nodes=None):
        """Other tenants hold that many GPUs on each of the first `nodes`."""
        member = self.members[cluster]
        member.tenants = {name: amounts({GPU: gpus}) for name in list(member.nodes)[:nodes]}
        self.settle()

    def attempts(self, name="job", child=None):
        """The member and id of each object that members have of a workload."""
        return [
            (member, id_)
            for member in self.members.values()
            for id_ in member.jobs
            if id_.uid == self.uids[name] and child in (None, id_.child)
        ]

    def finish(self, name="job", child=None, phase="Completed"):
        attempts = self.attempts(name, child)
        assert attempts
        for member, id_ in attempts:
            member.finish(id_, member.jobs[id_].end or phase)
        self.settle()

    def crash(self, child=None, pods=1, name="job"):
        for member, id_ in self.attempts(name, child):
            member.jobs[id_].faulty = pods
        self.settle()

    def running(self, name="job"):
        """How many pods of a workload are bound in each cluster."""
        pods = Counter()
        for member, id_ in self.attempts(name):
            job = member.jobs[id_]
            pods[job.child.cluster] += sum(map(len, job.pods.values()))
        return dict(+pods)

    def runs(self, name="job"):
        """Every attempt that was ever created, as its child and number."""
        created = [id_ for member in self.members.values() for id_ in member.created]
        return sorted(id_[1:] for id_ in created if id_.uid == self.uids[name])

    def placement(self, name="job"):
        return self.state.placement(self.state.workloads[self.uids[name]])

    def manifests(self, name="job"):
        """The objects that members get, by cluster."""
        uid, children = self.uids[name], self.placement(name).children.values()
        return {c.cluster: child_manifest(uid, c, self.state.catalog) for c in children}

    def events(self, name="job"):
        return [f"{event.reason}: {event.message}" for event in self.placement(name).events]

    def status(self, name="job"):
        uid = self.uids[name]

        def report_of(child):
            member = self.state.members.get(child.cluster)
            return member and member.children.get(AttemptId(uid, child.key, child.attempt))

        last = self.statuses.get(uid, {})
        self.statuses[uid] = roll_up(
            self.state.workloads[uid], self.placement(name), report_of, last
        )
        return self.statuses[uid]

    def phase(self, name="job"):
        return self.status(name)["phase"]

    def why(self, name="job"):
        return PendingStatus(self.scheduler).waiting(self.uids[name])

    def reasons(self, name="job"):
        return {r["cluster"]: (r["message"], r["never"]) for r in self.why(name)["reasons"]}
