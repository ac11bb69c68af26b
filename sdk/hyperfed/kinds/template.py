"""A child's object without its name: immutable, and known by its digest."""

import hashlib
from collections import Counter
from functools import cached_property

import orjson

from hyperfed.jsontypes import Json
from hyperfed.kinds import vcjob
from hyperfed.kinds.podsets import PodSet, Ref, host_anti_affinity, total_requests


def digest_of(value: object) -> str:
    encoded = orjson.dumps(value, option=orjson.OPT_SORT_KEYS)
    return hashlib.blake2b(encoded, digest_size=10).hexdigest()


class Template:
    """Nobody may change `manifest`: templates share their parts."""

    def __init__(self, manifest: Json) -> None:
        self.manifest = manifest
        self.spec: Json = manifest["spec"]
        self.namespace: str = manifest["metadata"]["namespace"]
        self.labels: dict[str, str] = manifest["metadata"].get("labels", {})
        self.queue: str = self.spec["queue"]
        self.priority_class: str = self.spec.get("priorityClassName", "")

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Template) and self.digest == other.digest)

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"Template({self.digest})"

    @cached_property
    def digest(self) -> str:
        return digest_of(self.manifest)

    @cached_property
    def fixed_digest(self) -> str:
        """Equal for two templates if a running child can go from one to the other."""
        return digest_of(vcjob.fixed_part(self.spec))

    @cached_property
    def api_kind(self) -> str:
        return f"{self.manifest['apiVersion']}/{self.manifest['kind']}"

    @cached_property
    def name_matters(self) -> bool:
        """Whether its pod sets depend on the child's name, which anti-affinity can select."""
        return any(host_anti_affinity(pod) for pod in vcjob.pod_specs(self.spec))

    @cached_property
    def _nameless_pod_sets(self) -> tuple[PodSet, ...]:
        return vcjob.pod_sets(self.namespace, "", self.spec)

    def pod_sets(self, name: str = "") -> tuple[PodSet, ...]:
        if name and self.name_matters:
            return vcjob.pod_sets(self.namespace, name, self.spec)
        return self._nameless_pod_sets

    @cached_property
    def pods(self) -> int:
        return sum(pod_set.pods for pod_set in self.pod_sets())

    @cached_property
    def requests(self) -> Counter[str]:
        return total_requests(self.pod_sets())

    @cached_property
    def references(self) -> tuple[Ref, ...]:
        return tuple(dict.fromkeys(vcjob.references(self.namespace, self.spec)))

    def with_spec(self, spec: Json) -> "Template":
        return Template(self.manifest | {"spec": spec})

    def updated_to(self, wanted: "Template") -> "Template":
        """What a running child made from this template becomes by an in-place edit."""
        return wanted.with_spec(vcjob.updated(self.spec, wanted.spec))
