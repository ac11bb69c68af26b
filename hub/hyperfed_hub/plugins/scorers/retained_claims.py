"""Prefers the cluster that has the volume claims which an earlier job of this name has left."""

from hyperfed.kinds.podsets import Ref
from hyperfed.kinds.volumes import CLAIM_KIND
from hyperfed_hub.plugins.interface import Candidate, ChildInfo, Score, Scorer


class RetainedClaims(Scorer[Ref]):
    def key(self, child: ChildInfo) -> Ref | None:
        template = child.template
        names = template.kind.adapter.retained_claims(template.manifest, child.workload.name)
        return next((Ref(CLAIM_KIND, template.namespace, name) for name in names), None)

    def score(self, key: Ref, candidate: Candidate) -> Score:
        return (key not in (candidate.cluster.fixtures or ()),)
