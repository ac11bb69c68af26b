"""Writes a child's GPU terms into its pods, so that the member gives them what was fitted."""

import copy

from hyperfed.jsontypes import Json
from hyperfed.kinds.generic import GenericJob
from hyperfed.kinds.paths import with_entries
from hyperfed.kinds.template import Template
from hyperfed.sharing.cards import HAMI, SCHEMES, Scheme
from hyperfed.sharing.requests import container_requests
from hyperfed.sharing.terms import NO_TERMS, Terms
from hyperfed_hub.placement.required_nodes import narrowed

_BYPASS = {"hami.io/webhook": "ignore"}
_ORDINARY_SCHEDULERS = (None, "", "default-scheduler", "volcano")


def with_gpu_terms(template: Template) -> Template:
    terms = template.gpu_terms
    if not any(own.nodes or own.scheme or own.bypass for own in terms.values()):
        return template
    copies: dict[int, Json] = {}
    manifest = copy.deepcopy(template.manifest, copies)
    # Several tasks may be made from one pod spec.
    specs = {
        id(spec): terms[task] for task, _, spec in template.job.pod_templates() if task in terms
    }
    for key, own in specs.items():
        spec = copies[key]
        if own.nodes:
            spec["affinity"] = narrowed(spec.get("affinity") or {}, own.nodes, ())
        if scheme := SCHEMES.get(own.scheme):
            _ask_for_cards(spec, scheme, own, under_kueue=bool(template.submission))
    # The webhook leaves a Volcano Job's pods alone, since they name another scheduler.
    for part in template.job.parts if isinstance(template.job, GenericJob) else ():
        if part.metadata_at and terms.get(part.name, NO_TERMS).bypass:
            manifest = with_entries(manifest, (*part.metadata_at, "labels"), _BYPASS)
    return Template(manifest)


def _ask_for_cards(spec: Json, scheme: Scheme, terms: Terms, *, under_kueue: bool) -> None:
    """Spells out the defaults that were assumed, since the member may be configured with others."""
    if spec.get("schedulerName") in _ORDINARY_SCHEDULERS:
        spec["schedulerName"] = scheme.scheduler
    containers = [*(spec.get("initContainers") or ()), *spec.get("containers", ())]
    for container, given in container_requests(scheme, containers):
        request, resources = terms.card_request(given), container["resources"]
        amounts = {scheme.cards: request.cards, scheme.memory: request.memory}
        if scheme is HAMI:
            amounts[scheme.percentage] = request.percentage
        spelled = {name: str(amount) for name, amount in amounts.items() if amount}
        if request.cores or scheme is HAMI:
            spelled[scheme.cores] = str(request.cores)
        if under_kueue and scheme is HAMI:
            # Kueue admits no job that names a resource which its ClusterQueue doesn't list.
            named = {
                scheme.cards,
                *(resources.get("requests") or ()),
                *(resources.get("limits") or ()),
            }
            spelled = {name: amount for name, amount in spelled.items() if name in named}
        names = (scheme.cards, scheme.memory, scheme.percentage, scheme.cores)
        requests, limits = (
            {
                name: value
                for name, value in (resources.get(side) or {}).items()
                if name not in names
            }
            for side in ("requests", "limits")
        )
        # Volcano admits a gang only if the nodes list all that it requests, and HAMi's don't.
        requested = {scheme.cards: spelled[scheme.cards]} if scheme is HAMI else spelled
        container["resources"] = resources | {
            "requests": requests | requested,
            "limits": limits | spelled,
        }
