"""The kinds of object that a hub holds, and the words for them."""

from dataclasses import dataclass
from difflib import get_close_matches

from hyperfed.errors import InvalidError, Problem
from hyperfed.jsontypes import Json


@dataclass(frozen=True, slots=True)
class Kind:
    name: str
    api_version: str
    plural: str
    short_names: tuple[str, ...]
    namespaced: bool
    workload: bool
    key: str
    """The unique lower-case word under which it is stored and shown."""

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]


def _kind(name: str, api_version: str, plural: str, *short: str, namespaced: bool = True) -> Kind:
    return Kind(name, api_version, plural, short, namespaced, workload=False, key=name.lower())


_KARMADA = "policy.karmada.io/v1alpha1"

HYPERJOB = Kind(
    "HyperJob", "training.volcano.sh/v1alpha1", "hyperjobs", ("hj",), True, True, "hyperjob"
)
VCJOB = Kind("Job", "batch.volcano.sh/v1alpha1", "jobs", ("vcjob", "vj"), True, True, "vcjob")
CLUSTER = _kind("Cluster", "hyperfed.io/v1alpha1", "clusters", namespaced=False)
CONFIG_MAP = _kind("ConfigMap", "v1", "configmaps", "cm")
SECRET = _kind("Secret", "v1", "secrets")
SERVICE_ACCOUNT = _kind("ServiceAccount", "v1", "serviceaccounts", "sa")
NAMESPACE = _kind("Namespace", "v1", "namespaces", "ns", namespaced=False)
QUEUE = _kind("Queue", "scheduling.volcano.sh/v1beta1", "queues", "q", namespaced=False)
PRIORITY_CLASS = _kind(
    "PriorityClass", "scheduling.k8s.io/v1", "priorityclasses", "pc", namespaced=False
)
PROPAGATION_POLICY = _kind("PropagationPolicy", _KARMADA, "propagationpolicies", "pp")
CLUSTER_PROPAGATION_POLICY = _kind(
    "ClusterPropagationPolicy", _KARMADA, "clusterpropagationpolicies", "cpp", namespaced=False
)
OVERRIDE_POLICY = _kind("OverridePolicy", _KARMADA, "overridepolicies", "op")
CLUSTER_OVERRIDE_POLICY = _kind(
    "ClusterOverridePolicy", _KARMADA, "clusteroverridepolicies", "cop", namespaced=False
)

KINDS = (
    HYPERJOB,
    VCJOB,
    CLUSTER,
    CONFIG_MAP,
    SECRET,
    SERVICE_ACCOUNT,
    NAMESPACE,
    QUEUE,
    PRIORITY_CLASS,
    PROPAGATION_POLICY,
    CLUSTER_PROPAGATION_POLICY,
    OVERRIDE_POLICY,
    CLUSTER_OVERRIDE_POLICY,
)


def _words(kind: Kind) -> list[str]:
    words = [kind.key, kind.name.lower(), kind.plural, *kind.short_names]
    if kind is VCJOB:
        words.append("vcjobs")
    version = kind.api_version.rpartition("/")[2]
    suffixes = ("", f".{kind.group}", f".{version}.{kind.group}") if kind.group else ("",)
    return [word + suffix for word in words for suffix in suffixes]


_BY_WORD = {word: kind for kind in KINDS for word in _words(kind)}
_BY_TYPE = {(kind.api_version, kind.name): kind for kind in KINDS}
_HELD = "hyperfed holds " + ", ".join("Volcano's Job" if k is VCJOB else k.name for k in KINDS)
_SHOWN = 80


def _nearest(word: str, cutoff: float) -> Kind | None:
    matches = get_close_matches(word[:_SHOWN].lower(), _BY_WORD, n=1, cutoff=cutoff)
    return _BY_WORD[matches[0]] if matches else None


def find_kind(word: str) -> Kind:
    """The kind that a user means by `hj`, `HyperJob`, `hyperjobs.training.volcano.sh` and so on."""
    if kind := _BY_WORD.get(word.lower()):
        return kind
    near = _nearest(word, 0.7)
    hint = f"did you mean {near.key}?" if near else f"use {', '.join(k.key for k in KINDS)}"
    raise InvalidError([Problem(f"there is no kind {word[:_SHOWN]!r}", hint=hint)])


def kind_of(obj: Json) -> Kind:
    """The kind that an object declares by its `apiVersion` and `kind`."""
    api_version, name = obj.get("apiVersion"), obj.get("kind")
    if not isinstance(name, str) or not name:
        message = "is required" if name in (None, "") else "must be a string"
        raise InvalidError([Problem(message, "kind", _HELD)])
    if isinstance(api_version, str) and (kind := _BY_TYPE.get((api_version, name))):
        return kind
    near = _nearest(name, 0.85)
    hint = f"did you mean apiVersion: {near.api_version}, kind: {near.name}?" if near else ""
    if not isinstance(api_version, str):
        message = "is required" if api_version is None else "must be a string"
        raise InvalidError([Problem(message, "apiVersion", hint)])
    message = f"{name[:_SHOWN]!r} of {api_version[:_SHOWN]!r} is not supported; {_HELD}"
    raise InvalidError(
        [Problem(message, "apiVersion" if near and near.name == name else "kind", hint)]
    )
