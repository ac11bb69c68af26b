"""Why a cluster can't take a child, whatever its free capacity."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from hyperfed import features
from hyperfed.kinds.podsets import Ref
from hyperfed.kinds.template import Template
from hyperfed.pods import untolerated
from hyperfed.quantity import accelerators_among
from hyperfed.registry import VCJOB, Kind, find_kind
from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.model.clusters import ClusterSpec
from hyperfed_hub.model.reports import CLAIM_KINDS, FIXTURES
from hyperfed_hub.plugins.gang_scheduler import lacks_scheduler
from hyperfed_hub.policy.catalog import Catalog
from hyperfed_hub.policy.propagation import Policy, affinity_miss

_BUILT_IN_CLASSES = ("system-cluster-critical", "system-node-critical")


class Reason(NamedTuple):
    cluster: str
    message: str
    never: bool = False
    """Waiting for other work to end, or for the cluster to come back, won't help."""


class Needs(NamedTuple):
    """What a template asks of a cluster, other than room."""

    kind: Kind
    api_kind: str
    lacks_scheduler: bool
    fixtures: tuple[Ref, ...]

    @classmethod
    def of(cls, template: Template) -> "Needs":
        fixtures = tuple(ref for ref in template.references if ref.kind in FIXTURES)
        return cls(template.kind, template.api_kind, lacks_scheduler(template), fixtures)

    @property
    def devices(self) -> bool:
        return any(ref.kind in CLAIM_KINDS for ref in self.fixtures)


class Constraints(NamedTuple):
    """What a child's workload asks of a cluster. It names no workload, so many share one."""

    namespace: str
    cluster_names: tuple[str, ...]
    named_by: str
    """The group that has those names. Empty for a plain job."""
    policy: Policy | None
    refusals: tuple[tuple[str, str], ...]
    detours: tuple[tuple[str, str], ...]
    patient: bool
    volume_home: str = ""
    """The cluster with the volume claim that it has used."""
    resumes: bool = False
    """It is a batch Job that has finished part of its work."""


def bar(
    terms: Constraints, needs: Needs | str, member: ClusterInfo, catalog: Catalog
) -> Reason | None:
    """A string for `needs` says why the cluster's overrides can't be applied."""
    name = member.spec.name
    if message := next(_exclusions(terms, member.spec), ""):
        return Reason(name, message, never=True)
    if isinstance(needs, str):
        return Reason(name, needs, never=True)
    lacks = list(_lacks(needs, terms.namespace, member, catalog))
    lacks += [message for cluster, message in terms.refusals if cluster == name]
    if terms.resumes and member.ready and features.PROGRESS not in member.info.features:
        lacks.append("its agent is too old to leave out what the Job has finished; upgrade it")
    if lacks:
        return Reason(name, "; ".join(lacks), never=True)
    if not terms.patient and (message := next(_delays(terms, member, catalog), "")):
        return Reason(name, message)
    return None


def _exclusions(terms: Constraints, cluster: ClusterSpec) -> Iterator[str]:
    policy = terms.policy
    if terms.volume_home not in ("", cluster.name):
        yield f"its volumeClaim is in {terms.volume_home}; delete it there to start afresh"
    if terms.cluster_names and cluster.name not in terms.cluster_names:
        field = terms.named_by and f"the clusterNames of {terms.named_by}"
        yield f"not in {field or 'the annotation hyperfed.io/cluster-names'}"
    if policy:
        misses = [affinity_miss(affinity, cluster) for term in policy.terms for affinity in term]
        if all(misses):
            yield f"fails the affinity of {policy}: {', and '.join(dict.fromkeys(misses))}"
        for spread in policy.spreads:
            if spread.domain(cluster) is None:
                yield f"has no {spread}, by which {policy} spreads"
    if taint := untolerated(cluster.taints, policy.tolerations if policy else ()):
        brief = policy and any(t.tolerates(taint) for t, _ in policy.brief_tolerations)
        which = (
            f"{policy} tolerates only for a time" if brief else "no policy tolerates for this job"
        )
        yield f"has the taint {taint}, which {which}"


def _unserved(needs: Needs, member: ClusterInfo) -> str:
    kind = needs.kind
    versions = sorted(
        served
        for served in member.info.kinds
        if served.startswith(f"{kind.group}/") and served.endswith(f"/{kind.name}")
    )
    if versions:
        return f"doesn't serve {needs.api_kind}, only {' and '.join(versions)}"
    advice = f"is {kind.adapter.operator} installed there"
    rights = "" if kind is VCJOB else ", and may the agent use it"
    return f"doesn't serve {needs.api_kind}; {advice}{rights}?"


def _lacks(needs: Needs, namespace: str, member: ClusterInfo, catalog: Catalog) -> Iterator[str]:
    if not member.ready:
        return
    api_version, _, kind = needs.api_kind.rpartition("/")
    if bar := member.info.allowance.job_refusal(api_version, kind, namespace):
        yield bar
        return
    if member.fixtures is not None and needs.api_kind not in member.info.kinds:
        yield _unserved(needs, member)
        return
    if needs.lacks_scheduler:
        yield (
            "has no gang scheduler; install Volcano or scheduler-plugins there, "
            "or do without by setting runPolicy.schedulingPolicy.minAvailable to 1"
        )
    if member.fixtures is not None:
        yield from _missing_fixtures(needs, member.fixtures, member, catalog)
    # A fleet file names no devices, so its accelerators stand for them.
    elif needs.devices and not accelerators_among(+member.table.totals):
        yield "has no accelerators for its resourceClaims"


def _missing_fixtures(
    needs: Needs, fixtures: Mapping[Ref, str], member: ClusterInfo, catalog: Catalog
) -> Iterator[str]:
    for ref in needs.fixtures:
        if obstacle := fixtures.get(ref):
            yield f"its {ref.kind} {ref.name} {obstacle}"
        elif obstacle is None and ref not in catalog.dependencies:
            if ref.kind == "PersistentVolumeClaim":
                yield f"has no {ref.kind} {ref.name} in namespace {ref.namespace}"
            elif ref.kind in CLAIM_KINDS:
                yield f"its agent reports no {ref.kind} {ref.name} in namespace {ref.namespace}"
            elif ref.name not in _BUILT_IN_CLASSES:
                yield f"has no {ref.kind} {ref.name}; create it there, or apply it to the hub"
        elif obstacle is None and (bar := _unwritable(ref.kind, member)):
            yield f"has no {ref.kind} {ref.name}, and {bar}"


def _unwritable(word: str, member: ClusterInfo) -> str:
    kind = find_kind(word)
    return member.info.allowance.kind_refusal(kind.api_version, kind.name)


def _delays(terms: Constraints, member: ClusterInfo, catalog: Catalog) -> Iterator[str]:
    if member.spec.unconfirmed:
        yield "is unconfirmed since the hub's store was replaced; see `hyperfed cluster confirm`"
    if member.spec.cordoned:
        emptied = "is being drained" if member.spec.draining else "is cordoned"
        yield "is evicted" if member.spec.evicted else emptied
    if not member.connected:
        yield "its agent is not connected"
    if member.info.trouble:
        yield f"its agent can't read the API server: {member.info.trouble}"
    if member.info.journal_trouble:
        yield f"its agent {member.info.journal_trouble}"
    yield from (why for cluster, why in terms.detours if cluster == member.spec.name)
    for name in terms.policy.dependent_overrides if terms.policy else ():
        if not catalog.has_override(terms.namespace, name):
            yield f"{terms.policy} waits for the override policy {name}"
