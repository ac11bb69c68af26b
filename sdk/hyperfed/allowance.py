"""Holds the limits that a member's owner sets on what the hub may write there.

The agent enforces them. The hub reads them too, so that it places no job where it would be refused.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Self

import orjson

from hyperfed import registry
from hyperfed.errors import ConfigError, InvalidError
from hyperfed.jsontypes import Json
from hyperfed.registry import Kind

NODE_PORTS, LOAD_BALANCERS, EXTERNAL_IPS = "node-ports", "load-balancers", "external-ips"
NAMED_VOLUMES, ADMIN_ACCESS = "named-volumes", "admin-access"
PRIVILEGES = (NODE_PORTS, LOAD_BALANCERS, EXTERNAL_IPS, NAMED_VOLUMES, ADMIN_ACCESS)
"""What an object may do only if the member's owner says so, since it reaches past its job."""

_PATTERN = re.compile(r"[-a-z0-9*]{1,63}")
_SUPPORTING = (
    *(registry.CONFIG_MAP, registry.SECRET, registry.SERVICE_ACCOUNT),
    *(registry.NAMESPACE, registry.QUEUE, registry.PRIORITY_CLASS),
    *registry.OPTIONAL_DEPENDENCIES.values(),
)
_MOST_NAMED = 10
_HARMLESS_ANNOTATIONS = ("hyperfed.io/", "prometheus.io/", "service.kubernetes.io/topology-")


@dataclass(frozen=True, slots=True)
class Allowance:
    """The namespaces and kinds that an agent accepts. An empty list sets no limit."""

    namespaces: tuple[str, ...] = ()
    """Names, in which `*` stands for any text."""
    kinds: tuple[str, ...] = ()
    """The `Kind.key` of each allowed kind."""
    secret_namespaces: tuple[str, ...] | None = None
    """The only namespaces in which the agent touches Secrets. Here None sets no limit."""
    reserved: tuple[str, ...] = ()
    """Namespaces that hold credentials. A pattern never allows them, only their exact name."""
    privileges: tuple[str, ...] = ()
    """Those of `PRIVILEGES` that are granted. Here an empty list grants none."""
    exec: bool = False
    """Users may run commands in their jobs' pods, and connect to those pods' ports."""

    @classmethod
    def parse(
        cls,
        namespaces: Iterable[str],
        kinds: Iterable[str],
        secret_namespaces: str | None = None,
        privileges: Iterable[str] = (),
        exec: bool = False,
    ) -> Self:
        """Read the agent's flags, whose values may be lists with commas."""
        patterns = _items(namespaces)
        for pattern in patterns:
            if not _PATTERN.fullmatch(pattern):
                raise ConfigError(
                    f"--allow-namespace {pattern[:80]!r} is neither a namespace "
                    "nor a pattern such as team-*"
                )
        keys = tuple(dict.fromkeys(map(_key_meant, _items(kinds))))
        granted = _items(privileges)
        for word in granted:
            if word not in PRIVILEGES:
                known = ", ".join(PRIVILEGES)
                raise ConfigError(f"--allow-privilege {word[:80]!r} is not one of {known}")
        return cls(patterns, keys, _names(secret_namespaces), privileges=granted, exec=exec)

    @property
    def named_namespaces(self) -> tuple[str, ...]:
        """Every allowed namespace, or nothing if a pattern is among them."""
        return () if any("*" in pattern for pattern in self.namespaces) else self.namespaces

    def namespace_refusal(self, namespace: str) -> str:
        """Return why nothing may be written in the namespace, or "" if it is allowed."""
        if namespace in self.reserved and namespace not in self.namespaces:
            return (
                f"its owner doesn't allow the namespace {namespace}, "
                "where a job could read the credentials of the cluster or its agent"
            )
        if not self.namespaces or (
            namespace and any(fnmatchcase(namespace, pattern) for pattern in self.namespaces)
        ):
            return ""
        return _refusal(f"the namespace {namespace}", self.namespaces)

    def secret_refusal(self, namespace: str) -> str:
        """Return why no Secret may be read or written in the namespace, or "" if one may."""
        if self.secret_namespaces is None or namespace in self.secret_namespaces:
            return ""
        return (
            f"its owner doesn't allow the hub's Secrets in the namespace {namespace}; "
            "ask for it to be added to the agent's secretNamespaces, "
            "or create the Secret in that cluster and not on the hub"
        )

    def kind_refusal(self, api_version: str, name: str) -> str:
        if not self.kinds:
            return ""
        builtin = registry.builtin_kind(api_version, name)
        key = builtin.key if builtin else f"{name.lower()}.{api_version.rpartition('/')[0]}"
        # An agent from before the kind was built in names it as it would a defined one.
        if key in self.kinds or (builtin and builtin.stored_key in self.kinds):
            return ""
        return _refusal(f"the kind {key}", self.kinds)

    def privilege_refusal(self, obj: Json) -> str:
        """Return which privilege the job or the dependency lacks, or "" if it may be written."""
        for path, privilege in privileges_of(obj):
            if privilege not in self.privileges:
                return f"{path} needs the privilege {privilege}, which its owner doesn't allow"
        return ""

    def exec_refusal(self, namespace: str) -> str:
        """Return why users can't reach into the namespace's pods, or "". It may be unknown."""
        if not self.exec:
            return (
                "its owner doesn't allow exec, port-forward and cp; "
                "ask for allowExec in the agent's chart, or the agent's flag --allow-exec"
            )
        return namespace and self.namespace_refusal(namespace)

    def job_refusal(self, api_version: str, kind: str, namespace: str) -> str:
        return self.namespace_refusal(namespace) or self.kind_refusal(api_version, kind)


def privileges_of(obj: Json) -> Iterator[tuple[str, str]]:
    """Yield each field of an object that it can't do without, with the privilege it needs."""
    spec, path = _mapping(obj, "spec"), "spec"
    if b'"storage":' in orjson.dumps(spec):
        yield from ((field, NAMED_VOLUMES) for field in _naming_volumes(spec, path))
    if obj.get("kind") == registry.RESOURCE_CLAIM_TEMPLATE.name:
        spec, path = _mapping(spec, "spec"), "spec.spec"
    requests = _mapping(spec, "devices").get("requests")
    for position, request in enumerate(requests if isinstance(requests, list) else ()):
        if _mapping(request, "exactly").get("adminAccess"):
            yield f"{path}.devices.requests[{position}].exactly.adminAccess", ADMIN_ACCESS


def _naming_volumes(value: object, path: str) -> Iterator[str]:
    """Yield the fields that pick a volume which exists already, and may hold another tenant's data.

    Any kind may have a claim's spec anywhere, so that is recognised by its request for storage.
    """
    if isinstance(value, list):
        for position, item in enumerate(value):
            yield from _naming_volumes(item, f"{path}[{position}]")
    elif isinstance(value, dict):
        if "storage" in _mapping(_mapping(value, "resources"), "requests"):
            yield from (f"{path}.{key}" for key in ("volumeName", "selector") if value.get(key))
        for key, item in value.items():
            if isinstance(item, dict | list):
                yield from _naming_volumes(item, f"{path}.{key}")


def exposing_annotations(service: Json) -> list[str]:
    """The keys of a Service's annotations that need the privilege `load-balancers`.

    A controller such as external-dns exposes even a ClusterIP Service for an annotation. Nobody
    can list all of those, so this has every key with a domain that isn't known to be harmless.
    """
    keys = _mapping(_mapping(service, "metadata"), "annotations")
    return [key for key in keys if "/" in key and not key.startswith(_HARMLESS_ANNOTATIONS)]


def _mapping(owner: object, field: str) -> Json:
    value = owner.get(field) if isinstance(owner, dict) else None
    return value if isinstance(value, dict) else {}


def _refusal(what: str, allowed: tuple[str, ...]) -> str:
    more = f" and {len(allowed) - _MOST_NAMED} more" if len(allowed) > _MOST_NAMED else ""
    return f"its owner doesn't allow {what}, only {', '.join(allowed[:_MOST_NAMED])}{more}"


def _items(values: Iterable[str]) -> tuple[str, ...]:
    # An empty item is kept and refused, since dropping it could lift the limit.
    return tuple(dict.fromkeys(item.strip() for value in values for item in value.split(",")))


def _names(text: str | None) -> tuple[str, ...] | None:
    if text is None or text == "*":
        return None
    names = _items([text]) if text else ()
    for name in names:
        if "*" in name or not _PATTERN.fullmatch(name):
            raise ConfigError(f"--secret-namespaces: {name[:80]!r} is not the name of a namespace")
    return names


def _key_meant(word: str) -> str:
    try:
        kind = _kind_meant(word)
    except InvalidError as error:
        raise ConfigError(f"--allow-kind: {error}") from None
    if not (kind.runs_on_members or kind in _SUPPORTING):
        hint = "; its children are of the kind vcjob" if kind is registry.HYPERJOB else ""
        raise ConfigError(f"--allow-kind: the hub writes no {kind.name} to a member{hint}")
    return kind.key


def _kind_meant(word: str) -> Kind:
    try:
        return registry.find_kind(word)
    except InvalidError:
        name, _, group = word.partition(".")
        if "." not in group:
            raise
        return registry.defined_kind(f"{group}/v1", name)
