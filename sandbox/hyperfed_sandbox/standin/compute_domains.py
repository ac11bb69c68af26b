"""Stands in for NVIDIA's controller, which makes a ResourceClaimTemplate for each ComputeDomain."""

from hyperfed.fleet.nvidia import CHANNEL_CLASS
from hyperfed.jsontypes import Json
from hyperfed_sandbox.standin.cache import ObjectCache, next_time
from hyperfed_sandbox.standin.objects import Key, child_metadata, deleting, key_of
from hyperfed_sandbox.standin.plan import Plan, Write
from hyperfed_sandbox.standin.workqueue import WorkQueue

DOMAIN_KINDS = _DOMAIN, _TEMPLATE = "ComputeDomain", "ResourceClaimTemplate"


def _template_key(domain: Json) -> Key:
    channel = domain.get("spec", {}).get("channel", {})
    return key_of(domain)[0], channel.get("resourceClaimTemplate", {}).get("name", "")


class ComputeDomainController:
    def __init__(self, cache: ObjectCache) -> None:
        self._cache = cache
        self._queue = WorkQueue(self._control, 0.02)

    def changed(self, kind: str) -> None:
        for key in self._cache[_DOMAIN] if kind in DOMAIN_KINDS and _DOMAIN in self._cache else ():
            self._queue.add(key)

    async def _control(self, key: Key) -> float:
        await self._cache.until_current()
        plan, domain = Plan(), self._cache[_DOMAIN].get(key)
        if domain and not deleting(domain):
            wanted = _template_key(domain)
            if wanted[1] and wanted not in self._cache[_TEMPLATE]:
                request = {"name": "channel", "exactly": {"deviceClassName": CHANNEL_CLASS}}
                spec = {"spec": {"devices": {"requests": [request]}}}
                template = {"metadata": child_metadata(domain, wanted[1]), "spec": spec}
                plan.then(Write("create", _TEMPLATE, template))
        return next_time(plan, await self._cache.carry_out(plan))
