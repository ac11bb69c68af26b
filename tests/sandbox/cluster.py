"""Runs the stand-in's decisions in virtual time, against a dict in place of an API server."""

import copy
import itertools
import math

from hyperfed_sandbox.standin.kubeflow.controller import CHILD_KINDS, reconcile_training
from hyperfed_sandbox.standin.kubeflow.job import FLAVOURS
from hyperfed_sandbox.standin.kubeflow.pod_groups import GangScheduling
from hyperfed_sandbox.standin.node.kubelet import EXIT_CODE, RUN_SECONDS, sync_pod
from hyperfed_sandbox.standin.objects import (
    COSCHEDULING,
    KINDS,
    controller_of,
    ended,
    owning_job,
    timestamp,
)
from hyperfed_sandbox.standin.plan import Write
from hyperfed_sandbox.standin.scheduling.nodes import Node
from hyperfed_sandbox.standin.scheduling.pod_info import PodInfo
from hyperfed_sandbox.standin.volcano import admission
from hyperfed_sandbox.standin.volcano.job_controller import JobContext, reconcile_job
from hyperfed_sandbox.standin.volcano.policies import Eviction
from hyperfed_sandbox.standin.volcano.queues import queue_of, reconcile_queue
from hyperfed_sandbox.standin.volcano.scheduler import schedule
from tests.sandbox.builders import node


class Cluster:
    def __init__(self, *nodes, operator_gangs=False):
        self.operator_gangs = operator_gangs
        self.now = 1_800_000_000.0
        self.objects = {kind: {} for kind in KINDS}
        self.phases = []
        self.notices = []
        self.refusals = 0
        self._uids = itertools.count()
        self._evictions = []
        self.add("Queue", {"metadata": {"name": "default"}, "status": {"state": "Open"}})
        for obj in nodes or [node("n0"), node("n1")]:
            self.add("Node", obj)

    @property
    def pods(self):
        return self.objects["Pod"]

    @property
    def job(self):
        return self.objects["Job"].get("j")

    @property
    def group(self):
        return self.objects["PodGroup"][f"j-{self.job['metadata']['uid']}"]

    def uids(self):
        return {name: pod["metadata"]["uid"] for name, pod in self.pods.items()}

    def bound(self):
        return {n: p["spec"]["nodeName"] for n, p in self.pods.items() if "nodeName" in p["spec"]}

    def add(self, kind, obj):
        self.write(Write("create", kind, obj))

    def submit(self, job):
        self.add("Job", job | {"spec": admission.with_defaults(job["spec"])})
        return self.run()

    def mark(self, name, marks):
        self.pods[name]["metadata"]["annotations"].update(marks)
        return self.run()

    def end_pod(self, name, code=0):
        return self.mark(name, {RUN_SECONDS: "0", EXIT_CODE: str(code)})

    def evict(self, name):
        self.write(Write("delete", "Pod", self.pods[name]))
        return self.run()

    def command(self, action, queue=""):
        self.add("Command", {"metadata": {"name": action}, "action": action, "target": queue})
        return self.run()

    def run(self, seconds=0):
        """Decide until nothing changes, at each time that a decision asks for."""
        end = self.now + seconds
        for _ in range(1000):
            before = copy.deepcopy(self.objects)
            wake_at = min(self._round(), default=math.inf)
            if self.objects == before:
                if wake_at > end:
                    self.now = end
                    return self
                self.now = wake_at
        raise AssertionError("the decisions never settle")

    def _round(self):
        for name, job in list(self.objects["Job"].items()):
            plan = reconcile_job(copy.deepcopy(job), self.job_context(name), self.now)
            self._evictions = [
                e
                for e in self._evictions
                if owning_job(e.pod)["name"] != name or e.pod["metadata"]["uid"] in plan.awaited
            ]
            yield self.carry_out(plan)
        for name, job in [item for kind in FLAVOURS for item in self.objects[kind].items()]:
            children = {
                kind: [o for o in self.objects[kind].values() if controller_of(o)["name"] == name]
                for kind in CHILD_KINDS
            }
            gang = (
                GangScheduling(self.objects["PodGroup"].get(name)) if self.operator_gangs else None
            )
            plan = reconcile_training(copy.deepcopy(job), children, self.now, gang)
            yield self.carry_out(plan)
        yield from self._control_queues()
        nodes = map(Node, self.objects["Node"].values())
        infos = [PodInfo.of(pod) for pod in self.pods.values()]
        groups = self.objects["PodGroup"].values()
        cogroups = {kind: self.objects[kind].values() for kind in COSCHEDULING}
        queues = self.objects["Queue"]
        yield self.carry_out(schedule(nodes, infos, groups, queues, self.now, cogroups))
        for pod in list(self.pods.values()):
            host = self.objects["Node"].get(pod["spec"].get("nodeName"))
            yield self.carry_out(sync_pod(pod, host, self.now))

    def _control_queues(self):
        queues = self.objects["Queue"]
        for name in list(queues):
            groups = [g for g in self.objects["PodGroup"].values() if queue_of(g) == name]
            commands = [c for c in self.objects["Command"].values() if c.get("target") == name]
            yield self.carry_out(reconcile_queue(name, queues, groups, commands, self.now))

    def job_context(self, name="j"):
        children = {
            kind: [obj for obj in found.values() if owning_job(obj).get("name") == name]
            for kind, found in self.objects.items()
        }
        commands = [c for c in self.objects["Command"].values() if not c.get("target")]
        return JobContext(
            children,
            commands,
            self._evictions,
            refusals=self.refusals,
            volume_claims=self.objects["PersistentVolumeClaim"],
        )

    def carry_out(self, plan):
        for write in itertools.chain(*plan.steps):
            self.write(write)
        self.notices += [(notice.reason, notice.message) for notice in plan.notices]
        return plan.wake_at

    def write(self, write):
        store, name = self.objects[write.kind], write.obj["metadata"]["name"]
        if write.verb == "create":
            assert name not in store
            store[name] = copy.deepcopy(write.obj)
            store[name]["metadata"].update(
                uid=str(next(self._uids)), namespace="ns", creationTimestamp=timestamp(self.now)
            )
            if write.kind == "Pod":
                store[name].setdefault("status", {"phase": "Pending"})
        elif write.verb == "bind":
            store[name]["spec"]["nodeName"] = write.body["name"]
            if notes := write.body.get("annotations"):
                store[name]["metadata"].setdefault("annotations", {}).update(notes)
        elif write.verb == "patch":
            notes = write.body.get("metadata", {}).get("annotations", {})
            store[name]["metadata"].setdefault("annotations", {}).update(notes)
            store[name].setdefault("spec", {}).update(write.body.get("spec", {}))
        elif write.verb in ("delete", "release"):
            self._delete(write.kind, store[name])
        else:
            store[name] = copy.deepcopy(write.obj)
            if write.kind == "Job" and name == "j":
                phase = write.obj["status"]["state"]["phase"]
                self.phases += [phase] * (self.phases[-1:] != [phase])

    def _delete(self, kind, obj):
        if kind == "Pod" and "nodeName" in obj["spec"] and not ended(obj):
            deadline = timestamp(self.now + 30)
            obj["metadata"].update(deletionTimestamp=deadline, deletionGracePeriodSeconds=30)
            return
        del self.objects[kind][obj["metadata"]["name"]]
        if kind == "Pod" and owning_job(obj):
            self._evictions.append(Eviction(obj, self.now))
