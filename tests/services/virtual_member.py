"""Plays a member cluster for a hub in virtual time, and keeps its own record of what has run."""

from dataclasses import replace

from hyperfed.kinds.podsets import Ref
from hyperfed.kinds.reading import parts_of
from hyperfed.quantity import UNIT
from hyperfed_hub.assignments.manifests import Intent, child_manifest, orders
from hyperfed_hub.model.reports import ChildReport, MemberInfo, Node, Presence, Report, TaskReport
from hyperfed_services.store import format as fmt

GPU = "nvidia.com/gpu"
KINDS = frozenset({"batch.volcano.sh/v1alpha1/Job", "batch/v1/Job"})
_STEP = 0.1


class VirtualMember:
    """It has one node. A job is one pod with one GPU, which runs until `finish`.

    `started` and `succeeded` have each job's array index, or else its name.
    """

    def __init__(self, gpus, name="west"):
        self.name, self.gpus = name, gpus
        self.started, self.succeeded, self.manifests = [], [], {}
        self.most_running = 0
        self._jobs, self._labels, self._unsent, self._told = {}, {}, {}, {}

    @property
    def running(self):
        return [self._labels[id_] for id_, job in self._jobs.items() if job.phase == "Running"]

    @property
    def stored(self):
        return len(self._jobs)

    def finish(self, *labels, phase="Completed"):
        """Ends those that run of these, or all."""
        for id_, job in self._jobs.items():
            if job.phase == "Running" and (not labels or self._labels[id_] in labels):
                count = {"succeeded" if phase == "Completed" else "failed": 1}
                tasks = (TaskReport(job.tasks[0].name, **count),)
                self._jobs[id_] = self._unsent[id_] = replace(
                    job, phase=phase, tasks=tasks, usage={}
                )
                self.succeeded += [self._labels[id_]] * (phase == "Completed")

    async def run(self, hub, clock, seconds=1.0):
        for _ in range(round(seconds / _STEP)):
            self._obey(hub)
            self._report(hub)
            await clock.advance(_STEP)

    def _obey(self, hub):
        given = [o for placement in hub.listers.placements.values() for o in orders(placement)]
        for order in (order for order in given if order.cluster == self.name):
            if order.intent is Intent.REMOVE:
                self._jobs.pop(order.id, None)
                self._unsent[order.id] = ChildReport(order.id, Presence.GONE)
            elif order.intent is Intent.CREATE and order.id not in self._jobs:
                self._create(order, child_manifest(order.id.uid, order.about, hub.listers.catalog))

    def _create(self, order, manifest):
        [part] = parts_of(manifest)
        variables = {v["name"]: v["value"] for v in part.template["spec"]["containers"][0]["env"]}
        index = variables.get("HYPERFED_ARRAY_INDEX")
        label = self._labels[order.id] = int(index) if index else order.about.name
        self.started.append(label)
        self.manifests[label] = manifest
        self._jobs[order.id] = self._unsent[order.id] = ChildReport(
            order.id,
            Presence.PRESENT,
            member_uid=str(len(self.started)),
            phase="Running",
            tasks=(TaskReport(part.name, running=1, bound=1),),
            usage={"n": {GPU: UNIT}},
        )
        self.most_running = max(self.most_running, len(self.running))

    def _report(self, hub):
        changed, self._unsent = self._unsent, {}
        for role in fmt.ROLES:
            if not (term := hub.leader_service.terms.get(role)):
                continue
            report = Report(children=dict(changed), usage={"n": {GPU: len(self.running) * UNIT}})
            if self._told.get(role) is not term.service:
                self._told[role], report.full = term.service, True
                report.children = changed | self._jobs
                report.info = MemberInfo(kinds=KINDS)
                report.nodes = {"n": Node("n", dict.fromkeys((GPU, "pods"), self.gpus * UNIT))}
                report.fixtures = {Ref(kind, "", "default"): "" for kind in ("Namespace", "Queue")}
            if report.full or changed:
                term.service.report(self.name, report)
