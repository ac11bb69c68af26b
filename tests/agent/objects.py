"""Builds the manifests and assignments that a hub would send."""

import orjson

from hyperfed import marks
from hyperfed.v1 import member_pb2 as pb
from hyperfed_agent.core.kinds import vcjob
from hyperfed_agent.core.model import Attempt, Ref
from hyperfed_agent.core.resources import DEPENDENCIES, POD_GROUP, is_namespaced

CLUSTER = "east"
GPU = "nvidia.com/gpu"
TRAINER = Ref("example.com/v1", "Trainer")
TFJOB, BATCH_JOB = Ref("kubeflow.org/v1", "TFJob"), Ref("batch/v1", "Job")
CHECK, CREATE, KEEP, REMOVE = pb.INTENT_CHECK, pb.INTENT_CREATE, pb.INTENT_KEEP, pb.INTENT_REMOVE


def marked(ref, notes):
    metadata = {
        "name": ref.name,
        "labels": {marks.MANAGED: "true"},
        "annotations": {marks.CLUSTER: CLUSTER, marks.OBJECT: f"{ref.namespace}/{ref.name}"}
        | notes,
    }
    if ref.namespace:
        metadata["namespace"] = ref.namespace
    return {"apiVersion": ref.api_version, "kind": ref.kind, "metadata": metadata}


def ref_of(obj):
    metadata = obj["metadata"]
    return Ref(obj["apiVersion"], obj["kind"], metadata.get("namespace", ""), metadata["name"])


def pod_spec(gpus=1):
    container = {"name": "main", "image": "trainer", "resources": {"limits": {GPU: str(gpus)}}}
    return {"restartPolicy": "Never", "containers": [container]}


class Work:
    """One attempt of a job with a single task."""

    def __init__(
        self, name="j", attempt=1, *, namespace="default", needs=(), gpus=1, pod_notes=None, **spec
    ):
        self.key = Attempt(f"uid-of-{name}", name, attempt)
        self.ref = vcjob.TYPE.at(namespace, name)
        self.needs = [need.object for need in needs]
        notes = {
            marks.WORKLOAD_UID: self.key.workload_uid,
            marks.CHILD: name,
            marks.ATTEMPT: str(attempt),
            marks.REVISION: "0",
            marks.NEEDS: ",".join(f"{need.kind}/{need.name}" for need in self.needs),
        }
        template = {"metadata": {"annotations": pod_notes or {}}, "spec": pod_spec(gpus)}
        task = {"name": "worker", "replicas": 2, "minAvailable": 2, "template": template}
        defaults = {"schedulerName": "volcano", "queue": "default", "minAvailable": 2}
        self.manifest = marked(self.ref, notes) | {"spec": defaults | {"tasks": [task]} | spec}

    def order(self, intent, **fields):
        manifest = orjson.dumps(self.manifest) if intent in (CHECK, CREATE) else b""
        return pb.Assignment(
            id=self.key.to_proto(),
            object=self.ref.to_proto(),
            intent=intent,
            needs=self.needs,
            **{"manifest": manifest} | fields,
        )

    def edit(self, revision, path="/spec/tasks/0/replicas", value=3):
        mark = "/metadata/annotations/" + marks.REVISION.replace("/", "~1")
        patch = [
            {"op": "add", "path": path, "value": value},
            {"op": "add", "path": mark, "value": str(revision)},
        ]
        return self.order(KEEP, revision=revision, patch=orjson.dumps(patch))

    def foreign(self):
        """Someone else's job of the same name."""
        return self.manifest | {
            "metadata": {"name": self.ref.name, "namespace": self.ref.namespace}
        }


class KindWork(Work):
    """One attempt of another kind. `spec` gets the maker of a part's marked pod template."""

    def __init__(self, kind, spec, name="j", attempt=1, *, namespace="default", group=None):
        super().__init__(name, attempt, namespace=namespace)
        self.ref = kind.at(namespace, name)
        self.label = marks.owner_label(*self.key)
        self.group = group and group.at(namespace, name)
        notes = self.manifest["metadata"]["annotations"]
        self.manifest = marked(self.ref, notes) | {"spec": spec(self.template)}

    def template(self, part, seconds=3600, gpus=1):
        notes = {marks.POD_TASK: part, "sandbox.hyperfed.io/run-seconds": str(seconds)}
        metadata = {"labels": {marks.POD_OWNER: self.label}, "annotations": notes}
        spec = pod_spec(gpus)
        spec["containers"][0]["name"] = "tensorflow"
        return {"metadata": metadata, "spec": spec}

    def order(self, intent, **fields):
        if self.group and intent in (CHECK, CREATE):
            group = marked(self.group, {}) | {"spec": {"minMember": 2}}
            fields = {"companions": [orjson.dumps(group)]} | fields
        return super().order(intent, **fields)


def tfjob(name="j", attempt=1, *, seconds=3600, group=POD_GROUP, **where):
    """A worker that runs for `seconds`, and a parameter server that outlives it."""

    def spec(template):
        parts = {"Worker": template("worker", seconds), "PS": template("ps")}
        return {"tfReplicaSpecs": {k: {"replicas": 1, "template": t} for k, t in parts.items()}}

    return KindWork(TFJOB, spec, name, attempt, group=group, **where)


def batch_job(name="j", *, seconds=3600, **where):
    def spec(template):
        return {"parallelism": 2, "completions": 2, "template": template("main", seconds)}

    return KindWork(BATCH_JOB, spec, name, **where)


def dependency(kind, name, namespace="default", digest="1", **content):
    ref = DEPENDENCIES[kind].at(namespace if is_namespaced(DEPENDENCIES[kind]) else "", name)
    manifest = marked(ref, {marks.HASH: digest}) | content
    return pb.Dependency(object=ref.to_proto(), manifest=orjson.dumps(manifest))


class HubView:
    """What a hub knows from the reports of one stream."""

    def __init__(self):
        self.parts = []
        self.member = None
        self.nodes, self.usage, self.children, self.fixtures = {}, {}, {}, {}
        self.admissions = {}

    def apply(self, part):
        self.parts.append(part)
        if part.HasField("member"):
            self.member = part.member
        self.nodes |= {node.name: node for node in part.nodes}
        self.usage |= {usage.name: dict(usage.used) for usage in part.usage}
        self.children |= {Attempt.of(child.id): child for child in part.children}
        self.fixtures |= {Ref.of(found.object): found.obstacle for found in part.fixtures}
        self.admissions |= {found.shape: found for found in part.admissions}
        for shape in part.removed_admissions:
            del self.admissions[shape]
        for name in part.removed_nodes:
            self.nodes.pop(name, None)
            self.usage.pop(name, None)
        for key in part.removed_children:
            self.children.pop(Attempt.of(key), None)
        for ref in part.removed_fixtures:
            self.fixtures.pop(Ref.of(ref), None)

    def child(self, work):
        return self.children.get(work.key, pb.ChildReport())

    def presence(self, work):
        """Such as "PRESENT", or None while nothing is reported."""
        child = self.children.get(work.key)
        return pb.Presence.Name(child.presence).removeprefix("PRESENCE_") if child else None

    def counts(self, work):
        (task,) = self.child(work).tasks or [pb.TaskReport()]
        about_the_task = ("name", "replicas", "min_available")
        return {f.name: value for f, value in task.ListFields() if f.name not in about_the_task}


def hypernode(name, tier, *members, **spec):
    """Each member is a node's selector, or comes from `inner`."""
    listed = [each if "type" in each else {"type": "Node", "selector": each} for each in members]
    head = {"apiVersion": "topology.volcano.sh/v1alpha1", "kind": "HyperNode"}
    return head | {"metadata": {"name": name}, "spec": {"tier": tier, "members": listed, **spec}}


def inner(*names):
    return [{"type": "HyperNode", "selector": {"exactMatch": {"name": name}}} for name in names]


def kueue_topology(name, *labels):
    head = {"apiVersion": "kueue.x-k8s.io/v1beta2", "kind": "Topology", "metadata": {"name": name}}
    return head | {"spec": {"levels": [{"nodeLabel": label} for label in labels]}}
