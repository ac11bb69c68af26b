"""Reads a TFJob, PyTorchJob or MPIJob, and applies the training operator's defaults."""

from dataclasses import dataclass
from typing import NamedTuple

from hyperfed.jsontypes import Json
from hyperfed_sandbox.standin.objects import KINDS, key_of

LABEL = "training.kubeflow.org/"


class Flavour(NamedTuple):
    field: str
    roles: tuple[str, ...]
    leaders: tuple[str, ...]
    """A job that has one of these roles succeeds with it."""
    restart_policy: str
    container: str = ""
    port: int = 0


FLAVOURS = {
    "TFJob": Flavour(
        "tfReplicaSpecs",
        ("Chief", "Master", "PS", "Worker", "Evaluator"),
        ("Chief", "Master"),
        "Never",
        "tensorflow",
        2222,
    ),
    "PyTorchJob": Flavour(
        "pytorchReplicaSpecs", ("Master", "Worker"), ("Master",), "OnFailure", "pytorch", 23456
    ),
    "MPIJob": Flavour("mpiReplicaSpecs", ("Launcher", "Worker"), ("Launcher",), "Never"),
}


@dataclass(frozen=True, slots=True)
class Role:
    """A replica type."""

    name: str
    replicas: int
    restart_policy: str
    template: Json


class TrainingJob:
    def __init__(self, obj: Json) -> None:
        self.obj = obj
        self.kind: str = obj["kind"]
        self.flavour = FLAVOURS[self.kind]
        self.namespace, self.name = key_of(obj)
        self.uid: str = obj["metadata"]["uid"]
        self.spec: Json = obj.get("spec") or {}
        self.policy: Json = self.spec.get("runPolicy") or {}
        given = self.spec.get(self.flavour.field) or {}
        self.roles = [self._role(name, spec or {}) for name, spec in given.items()]
        self.leader = next((r for r in self.roles if r.name in self.flavour.leaders), None)
        self.workers = next((r for r in self.roles if r.name == "Worker"), None)
        self.size = sum(role.replicas for role in self.roles)
        self.port_name = f"{self.kind.lower()}-port"

    def pod_name(self, role: Role, index: int) -> str:
        name = f"{self.name}-{role.name.lower()}"
        return name if role.name == "Launcher" else f"{name}-{index}"

    def pod_names(self, role: Role) -> list[str]:
        return [self.pod_name(role, index) for index in range(role.replicas)]

    def port(self, role: Role) -> int:
        containers = (role.template.get("spec") or {}).get("containers") or ()
        named = (
            int(port["containerPort"])
            for container in containers
            if container.get("name") == self.flavour.container
            for port in container.get("ports") or ()
            if port.get("name") == self.port_name
        )
        return next(named, self.flavour.port)

    def labels(self, role: Role) -> dict[str, str]:
        return {
            f"{LABEL}job-name": self.name,
            f"{LABEL}operator-name": f"{self.kind.lower()}-controller",
            f"{LABEL}replica-type": role.name.lower(),
        }

    def child_metadata(self, name: str) -> Json:
        owner = {"apiVersion": KINDS[self.kind][0], "kind": self.kind, "name": self.name}
        owner_flags = {"uid": self.uid, "controller": True, "blockOwnerDeletion": True}
        return {"name": name, "namespace": self.namespace, "ownerReferences": [owner | owner_flags]}

    def _role(self, name: str, spec: Json) -> Role:
        name = next((known for known in self.flavour.roles if known.lower() == name.lower()), name)
        replicas = spec.get("replicas")
        if replicas is None:
            replicas = 0 if (self.kind, name) == ("MPIJob", "Worker") else 1
        policy = spec.get("restartPolicy") or self.flavour.restart_policy
        return Role(name, replicas, policy, spec.get("template") or {})
