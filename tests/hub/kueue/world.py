"""Adds members with Kueue to the in-memory fleet. The sandbox's stand-in chooses their flavors."""

from collections import Counter, defaultdict
from dataclasses import replace

from hyperfed import registry, selectors
from hyperfed.fleet.kueue import Kueue
from hyperfed.kinds.podsets import Ref
from hyperfed.kueue import fixtures
from hyperfed.pods import amounts, read_tolerations
from hyperfed_hub.assignments.shared_gpus import with_gpu_terms
from hyperfed_hub.model.reports import KueueState, Report
from hyperfed_hub.placement.required_nodes import with_node_affinity
from hyperfed_sandbox.standin.kueue import jobs
from hyperfed_sandbox.standin.kueue.flavors import FlavorAssigner, Mode
from hyperfed_sandbox.standin.kueue.quota import build_tree
from tests.hub.builders import GPU, node
from tests.hub.kinds import SERVED, KindWorld
from tests.hub.world import FakeMember

WITHOUT_VOLCANO = SERVED - {f"{registry.VCJOB.api_version}/Job"}


def cluster_queue(gpus=8, name="team", **fields):
    """`gpus` is a number, or one for each flavor."""
    quotas = gpus if isinstance(gpus, dict) else {"default": gpus}
    limits = {key: {GPU: fields.pop(key)} for key in list(fields) if key.endswith("Limit")}
    flavors = [{"name": f, "nominalQuota": {GPU: n}, **limits} for f, n in quotas.items()]
    return {"name": name, "flavors": flavors, **fields}


class KueueMember(FakeMember):
    def __init__(self, name, nodes):
        super().__init__(name, nodes)
        self.contents, self.others, self.admitted, self.states = {}, {}, {}, {}
        self.admits, self._told = True, None

    def set_up(self, *queues, **fields):
        kueue = Kueue(clusterQueues=list(queues), **fields)
        self.objects = defaultdict(dict)
        for obj in kueue.objects([GPU]):
            self.objects[obj["kind"]][obj["metadata"]["name"]] = obj
        own = kueue.contents([GPU])
        others = {r: text for r, text in self.fixtures.items() if r.kind not in fixtures.KINDS}
        self.fixtures = others | dict.fromkeys(own, "")
        self.contents = {r: text for r, text in self.contents.items() if r in others} | own

    def edit(self, kind, name, **spec):
        obj = self.objects[kind][name]
        obj["spec"] |= spec
        ref = Ref(kind, obj["metadata"].get("namespace", ""), name)
        self.contents = self.contents | {ref: fixtures.content_of(kind, obj)}

    def _id_of(self, job):
        return next(id_ for id_, own in self.jobs.items() if own is job)

    def _queue_usage(self):
        used = {name: Counter(self.others.get(name, {})) for name in self.objects["ClusterQueue"]}
        for id_, (queue, assignment) in self.admitted.items():
            if id_ in self.jobs and not self.jobs[id_].end:
                used[queue].update(assignment.usage)
        return used

    def _admit(self, job):
        template = with_gpu_terms(with_node_affinity(job.child.template, job.child))
        kind = jobs.BATCH_JOB if template.kind is registry.BATCH_JOB else template.kind.name
        pod_sets = jobs.Job(kind, template.manifest).pod_sets()
        name = self.objects["LocalQueue"][template.submission.local_queue]["spec"]["clusterQueue"]
        tree = build_tree(self.objects["ClusterQueue"], {}, ())
        for queue, used in self._queue_usage().items():
            tree[queue].usage = used
        queue, flavors = self.objects["ClusterQueue"][name], self.objects["ResourceFlavor"]
        assignment = FlavorAssigner(queue, tree[name], flavors).assign(pod_sets)
        if assignment.mode is Mode.FIT:
            self.admitted[self._id_of(job)] = name, assignment

    def _bind(self, job):
        id_, self._flavors = self._id_of(job), []
        if job.child.template.submission:
            if self.admits and id_ not in self.admitted and id_ not in self.states:
                self._admit(job)
            if id_ not in self.admitted:
                return
            names = {flavor for flavor, _ in self.admitted[id_][1].usage}
            self._flavors = [self.objects["ResourceFlavor"][name]["spec"] for name in names]
        super()._bind(job)

    def _fits(self, name, shape, used):
        rules = shape.rules
        for flavor in self._flavors:
            rules = replace(
                rules,
                selector=rules.selector + selectors.from_labels(flavor.get("nodeLabels")),
                tolerations=rules.tolerations + read_tolerations(flavor.get("tolerations")),
            )
        return super()._fits(name, shape._replace(rules=rules), used)

    def stop(self, id_, state=None, reason="", message=""):
        """Kueue takes the job's quota and pods. Without a state, the job queues again."""
        del self.admitted[id_]
        self.jobs[id_].pods.clear()
        if state:
            self.states[id_] = {"kueue": state, "reason": reason, "message": message}

    def _report_on(self, id_, job):
        report = super()._report_on(id_, job)
        if job.end or not job.child.template.submission:
            return report
        if id_ in self.admitted:
            queue, assignment = self.admitted[id_]
            return replace(report, kueue=KueueState.ADMITTED, reserved={queue: assignment.usage})
        waiting = {"kueue": KueueState.WAITING, "reason": "NotAdmitted", "message": "not yet"}
        tasks = tuple(task._replace(pending=0, replicas=task.pending) for task in report.tasks)
        return replace(report, phase="Suspended", tasks=tasks, **self.states.get(id_, waiting))

    def report(self):
        report, before = super().report(), self._told
        self._told = contents, usage = self.contents, self._queue_usage()
        if report is None and before == self._told:
            return None
        report = report or Report()
        edited = [ref for ref in contents if report.full or before[0].get(ref) != contents[ref]]
        report.fixtures |= {ref: self.fixtures[ref] for ref in edited}
        report.contents = {ref: contents[ref] for ref in report.fixtures if ref in contents}
        report.queue_usage = usage if report.full or usage != before[1] else {}
        return report


class KueueWorld(KindWorld):
    def add_kueue(self, name, nodes, *queues, **fields):
        """Join a cluster that has Kueue and no Volcano."""
        member = KueueMember(name, [node()] * nodes if isinstance(nodes, int) else nodes)
        member.set_up(*(queues or [cluster_queue()]), **fields)
        self.members[name] = member
        self.configure(name)
        self.serve(name, kinds=WITHOUT_VOLCANO)
        return member

    def tenants_use(self, cluster, gpus, queue="team", flavor="default"):
        self.members[cluster].others[queue] = {(flavor, GPU): amounts({GPU: gpus})[GPU]}
        self.settle()

    def stop(self, *state, name="job"):
        [(member, id_)] = self.attempts(name)
        member.stop(id_, *state)
        self.settle()

    def flavors(self, name="job"):
        """Those that Kueue has given the job for its GPUs."""
        [(member, id_)] = self.attempts(name)
        return {flavor for flavor, resource in member.admitted[id_][1].usage if resource == GPU}
