"""Tests which of the hub's device selectors a gateway sends to agents."""

from types import SimpleNamespace

from hyperfed.registry import kind_of
from hyperfed_hub.policy.catalog import Catalog
from hyperfed_services.gateway.assignments import ClusterAssignments, Outbox
from hyperfed_services.gateway.device_selectors import DeviceSelectors
from hyperfed_services.store.indexer import Delta
from tests.hub import devices as d


def stored(*expressions):
    obj = d.template(d.choice(1, *expressions))
    return SimpleNamespace(kind=kind_of(obj), object=obj)


def test_agents_get_only_the_selectors_that_read_identities_and_only_when_those_change():
    selectors = DeviceSelectors()
    outbox = Outbox("a", ClusterAssignments(), Catalog(), None, selectors=selectors)

    def sent(old, new):
        selectors.follow(Delta([(old, new)]))
        parts = (part for part in outbox.drain() if part.HasField("device_selectors"))
        return [list(part.device_selectors.expressions) for part in parts]

    by_uuid, computed = f"{d.GPU}.uuid == 'x'", f"{d.GPU}['uu' + 'id'] == 'x'"
    plain, mixed = stored(f"{d.GPU}.brand == 'x'"), stored(by_uuid, "true", computed)
    assert sent(None, plain) == []
    assert sent(plain, mixed) == [[by_uuid, computed]]
    assert sent(mixed, mixed) == []
    assert sent(mixed, None) == [[]]
