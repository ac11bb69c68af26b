"""Writes into a child what its pods' DRA claims ask for and cost in each cluster."""

from hyperfed.kinds.podsets import Ref
from hyperfed.kinds.template import Template
from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.cache.dra.resolution import resolve
from hyperfed_hub.model.changelog import EventKind
from hyperfed_hub.model.reports import CLAIM_KINDS
from hyperfed_hub.plugins.interface import Mutator
from hyperfed_hub.policy.catalog import Catalog

Claims = tuple[Ref, ...]


def claims_of(template: Template) -> Claims | None:
    return tuple([ref for ref in template.references if ref.kind in CLAIM_KINDS]) or None


class ResolveDeviceClaims(Mutator[Claims, str]):
    """A filter words what is amiss, so that clusters which differ in that share one template."""

    retry_on = frozenset({EventKind.MEMBER_OBJECTS, EventKind.HUB_OBJECTS})

    def key(self, template: Template) -> Claims | None:
        return claims_of(template)

    def read(self, key: Claims, cluster: ClusterInfo, catalog: Catalog) -> str:
        return resolve(key, cluster, catalog).mark

    def mutate(self, template: Template, value: str) -> Template:
        return template.with_claims(value)
