"""Builds a TrainJob's JobSet and the objects that go with it, as Trainer's plugins do."""

import copy
from collections import Counter

from hyperfed.jsontypes import Json
from hyperfed.pods import amounts
from hyperfed.quantity import UNIT, format_quantity
from hyperfed_sandbox.standin.objects import COSCHEDULING, GROUP_NAME, child_metadata, key_of
from hyperfed_sandbox.standin.trainer.patching import merge, patch_template, upsert
from hyperfed_sandbox.standin.trainer.runtimes import STEP

_TORCH_PORT = 29500
_INDEX = "metadata.annotations['batch.kubernetes.io/job-completion-index']"


def _pod(job: Json) -> Json:
    template: Json = job["template"]["spec"]["template"]
    return template


def _step(job: Json) -> str:
    return str(job["template"].get("metadata", {}).get("labels", {}).get(STEP, ""))


def _container(job: Json, name: str) -> Json:
    """One that isn't there is a blank, whose changes are lost."""
    return next((each for each in _pod(job)["spec"]["containers"] if each["name"] == name), {})


def _set_variables(container: Json, variables: dict[str, str]) -> None:
    upsert(container, "env", *({"name": key, "value": value} for key, value in variables.items()))


class Builder:
    def __init__(self, trainjob: Json, runtime: Json) -> None:
        self._trainjob, self._name = trainjob, key_of(trainjob)[1]
        self._spec: Json = trainjob["spec"]
        self._trainer: Json = self._spec.get("trainer", {})
        self._policy: Json | None = runtime["spec"].get("mlPolicy")
        self._group_policy: Json = runtime["spec"].get("podGroupPolicy", {})
        self._mpi: Json | None = (self._policy or {}).get("mpi")
        self._template = copy.deepcopy(runtime["spec"]["template"])
        patch_template(self._template, self._spec)
        self._jobs: list[Json] = self._template["spec"]["replicatedJobs"]
        self._objects: list[tuple[str, Json]] = []

    def build(self) -> list[tuple[str, Json]]:
        """Return each object with its kind. The JobSet comes last."""
        for job in self._jobs:
            count = self._count(job)
            job["template"]["spec"] |= {"parallelism": count, "completions": count}
            self._fill_in(job)
        if self._mpi is not None:
            self._add_mpi(self._mpi)
        self._add_pod_group()
        spec = self._template["spec"] | {"suspend": self._spec.get("suspend", False)}
        metadata = self._template["metadata"] | child_metadata(self._trainjob, self._name)
        return [*self._objects, ("JobSet", {"metadata": metadata, "spec": spec})]

    @property
    def _launcher_is_node(self) -> bool:
        return bool(self._mpi and self._mpi.get("runLauncherAsNode"))

    def _count(self, job: Json) -> int:
        count: int = job["template"]["spec"].get("parallelism", 1)
        if _step(job) == "trainer" and self._policy is not None:
            count = self._policy.get("numNodes", 1)
        if "numNodes" not in self._trainer:
            return count
        nodes: int = self._trainer["numNodes"]
        if self._mpi is None:
            return nodes if _step(job) == "trainer" else count
        if job["name"] != "node":
            return count
        return max(nodes - 1, 1) if self._launcher_is_node else nodes

    def _fill_in(self, job: Json) -> None:
        step, trainer, node = _step(job), self._trainer, _container(job, "node")
        for source, given in self._spec.get("initializer", {}).items():
            if step == f"{source}-initializer":
                _initialize(_container(job, step), given)
        if step == "trainer":
            node |= {key: trainer[key] for key in ("image", "command", "args") if key in trainer}
        if step == "trainer" or (self._launcher_is_node and job["name"] == "node"):
            upsert(node, "env", *trainer.get("env", ()))
            if self._policy is not None and "resourcesPerNode" in trainer:
                merge(node, {"resources": trainer["resourcesPerNode"]})
                node["resources"].pop("claims", None)
        # Like Trainer, it sets nothing for a TrainJob that has no `trainer`.
        if step == "trainer" and "torch" in (self._policy or ()) and "trainer" in self._spec:
            self._add_torch(node, job["template"]["spec"]["parallelism"])

    def _add_torch(self, node: Json, count: int) -> None:
        resources = self._trainer.get("resourcesPerNode") or node.get("resources", {})
        asked = amounts(resources.get("limits")) | amounts(resources.get("requests"))
        by_default = "auto" if any("gpu" in r for r in asked) else -(-asked.get("cpu", 1) // UNIT)
        variables = {
            "PET_NNODES": str(count),
            "PET_NPROC_PER_NODE": str(self._trainer.get("numProcPerNode", by_default)),
            "PET_MASTER_ADDR": f"{self._name}-node-0-0.{self._name}",
            "PET_MASTER_PORT": str(_TORCH_PORT),
        }
        _set_variables(node, variables)
        rank = {"name": "PET_NODE_RANK", "valueFrom": {"fieldRef": {"fieldPath": _INDEX}}}
        upsert(node, "env", rank)
        upsert(node, "ports", {"containerPort": _TORCH_PORT}, key="containerPort")

    def _add_mpi(self, mpi: Json) -> None:
        name, hosts = self._name, []
        slots = self._trainer.get("numProcPerNode", mpi.get("numProcPerNode", 1))
        keys = {"name": "mpi-ssh-auth", "secret": {"secretName": f"{name}-mpi-ssh-auth"}}
        hostfile = {"name": "mpi-hostfile", "configMap": {"name": f"{name}-mpi-hostfile"}}
        for job in (job for job in self._jobs if job["name"] in ("node", "launcher")):
            node, launches = _container(job, "node"), job["name"] == "launcher"
            volumes = [(keys, mpi.get("sshAuthMountPath", "/root/.ssh"))]
            for volume, path in volumes + [(hostfile, "/etc/mpi")] * launches:
                upsert(_pod(job)["spec"], "volumes", volume)
                mount = {"name": volume["name"], "mountPath": path}
                upsert(node, "volumeMounts", mount, key="mountPath")
            if launches:
                _set_variables(node, {"OMPI_MCA_orte_default_hostfile": "/etc/mpi/hostfile"})
            if self._launcher_is_node or not launches:
                pods = range(job["template"]["spec"]["parallelism"])
                hosts += [f"{name}-{job['name']}-0-{i}.{name} slots={slots}\n" for i in pods]
        self._add(
            "Secret", f"{name}-mpi-ssh-auth", data={"ssh-privatekey": "", "ssh-publickey": ""}
        )
        self._add("ConfigMap", f"{name}-mpi-hostfile", data={"hostfile": "".join(hosts)})

    def _add_pod_group(self) -> None:
        """As in Trainer, it counts the jobs that come later, and nothing that is only a limit."""
        members, requests = 0, Counter[str]()
        for job in self._jobs:
            members += (count := job["template"]["spec"]["parallelism"])
            for container in _pod(job)["spec"]["containers"]:
                asked = amounts(container.get("resources", {}).get("requests"))
                requests.update({name: amount * count for name, amount in asked.items()})
        needed = {name: format_quantity(amount, name) for name, amount in requests.items()}
        spec: Json = {"minMember": members, "minResources": needed}
        if "volcano" in self._group_policy:
            kind, mark = "PodGroup", {"annotations": {GROUP_NAME: self._name}}
            notes = self._template["metadata"].get("annotations", {})
            spec |= self._group_policy["volcano"]
            spec["queue"] = notes.get("scheduling.volcano.sh/queue-name", "default")
        elif "coscheduling" in self._group_policy:
            kind, mark = "Coscheduling", {"labels": {COSCHEDULING["Coscheduling"]: self._name}}
            spec |= self._group_policy["coscheduling"]
        else:
            return
        for job in self._jobs:
            merge(_pod(job), {"metadata": mark})
        self._add(kind, self._name, spec=spec)

    def _add(self, kind: str, name: str, **fields: Json) -> None:
        self._objects.append((kind, {"metadata": child_metadata(self._trainjob, name), **fields}))


def _initialize(container: Json, given: Json) -> None:
    if "storageUri" in given:
        _set_variables(container, {"STORAGE_URI": given["storageUri"]})
    upsert(container, "env", *given.get("env", ()))
    if "secretRef" in given:
        container.setdefault("envFrom", []).append({"secretRef": given["secretRef"]})
