"""Reads a VCJob. It may lack every default if it bypassed admission."""

from dataclasses import dataclass

from hyperfed.jsontypes import Json
from hyperfed_sandbox.standin.objects import KINDS, TASK, annotations, key_of, status_of

VERSION = "volcano.sh/job-version"
INDEX = "volcano.sh/task-index"
PARTITION = "volcano.sh/partition-id"
DISMISSED = "sandbox.hyperfed.io/dismissed"
"""Annotation on a pod that the controller itself deletes, so that it doesn't count as evicted."""


@dataclass(frozen=True, slots=True)
class Task:
    name: str
    replicas: int
    min_available: int
    spec: Json

    @classmethod
    def of(cls, spec: Json) -> "Task":
        replicas: int = spec.get("replicas", 0)
        return cls(spec.get("name", ""), replicas, spec.get("minAvailable", replicas), spec)

    @property
    def template(self) -> Json:
        return self.spec.get("template") or {}

    def among(self, pods: list[Json]) -> list[Json]:
        return [pod for pod in pods if annotations(pod).get(TASK) == self.name]


class Job:
    def __init__(self, obj: Json) -> None:
        self.obj = obj
        self.namespace, self.name = key_of(obj)
        self.uid: str = obj["metadata"]["uid"]
        self.spec: Json = obj.get("spec") or {}
        self.status = status_of(obj)
        self.tasks = [Task.of(task) for task in self.spec.get("tasks") or ()]
        self.replicas = sum(task.replicas for task in self.tasks)
        self.min_available: int = self.spec.get("minAvailable", 0)
        self.max_retry: int = self.spec.get("maxRetry") or 3
        self.queue: str = self.spec.get("queue") or "default"
        self.phase: str = self.status.get("state", {}).get("phase", "")
        self.version: int = self.status.get("version", 0)
        self.retries: int = self.status.get("retryCount", 0)
        self.group_name = f"{self.name}-{self.uid}"

    def pod_name(self, task: Task, index: int) -> str:
        return f"{self.name}-{task.name}-{index}"

    def is_current(self, pod: Json) -> bool:
        """Whether `pod` was made since the whole job was last killed, and is still wanted."""
        marks = annotations(pod)
        return marks.get(VERSION) == str(self.version) and DISMISSED not in marks

    def child_metadata(self, name: str) -> Json:
        owner = {"apiVersion": KINDS["Job"][0], "kind": "Job", "name": self.name, "uid": self.uid}
        return {
            "name": name,
            "namespace": self.namespace,
            "ownerReferences": [owner | {"controller": True, "blockOwnerDeletion": True}],
        }
