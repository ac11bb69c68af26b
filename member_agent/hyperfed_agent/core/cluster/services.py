"""Confines the hub's Services to what the member's owner allows, and compares them with its own."""

from hyperfed import marks
from hyperfed.allowance import (
    EXTERNAL_IPS,
    LOAD_BALANCERS,
    NODE_PORTS,
    Allowance,
    exposing_annotations,
)
from hyperfed.jsontypes import Json
from hyperfed.kinds.paths import with_entries, without
from hyperfed_agent.core import ownership

_OF_LOAD_BALANCERS = (
    "allocateLoadBalancerNodePorts",
    "healthCheckNodePort",
    "loadBalancerClass",
    "loadBalancerIP",
    "loadBalancerSourceRanges",
)


def confined(service: Json, allowance: Allowance) -> Json:
    """Return the Service so that it selects only our pods, and is exposed only as allowed."""
    spec, granted = dict(service["spec"]), allowance.privileges
    needed = {"NodePort": NODE_PORTS, "LoadBalancer": LOAD_BALANCERS}.get(spec.get("type", ""))
    dropped = [] if EXTERNAL_IPS in granted else ["externalIPs"]
    if needed and needed not in granted:
        spec["type"] = "ClusterIP"
        dropped += _OF_LOAD_BALANCERS
    for key in () if LOAD_BALANCERS in granted else exposing_annotations(service):
        service = without(service, ("metadata", "annotations", key))
    exposed = needed in granted
    if not (exposed and NODE_PORTS in granted):
        dropped.append("healthCheckNodePort")
        spec["ports"] = [without(port, ("nodePort",)) for port in spec.get("ports", ())]
    spec = {field: value for field, value in spec.items() if field not in dropped}
    if not (exposed or spec.get("externalIPs")):
        spec.pop("externalTrafficPolicy", None)
    spec["selector"] = spec.get("selector", {}) | {marks.MANAGED: "true"}
    # So that the copy is out of date once the owner allows more, or less.
    digest = ",".join([ownership.annotations(service).get(marks.HASH, ""), *sorted(granted)])
    return with_entries(service | {"spec": spec}, ("metadata", "annotations"), {marks.HASH: digest})


def is_headless(service: Json) -> bool:
    return bool(service["spec"].get("clusterIP") == "None")


def serves(wanted: Json, live: Json) -> bool:
    """Whether the member's own Service leads to the same pods, on at least the same ports."""
    return _reach(wanted) == _reach(live) and _ports(wanted) <= _ports(live)


def _reach(service: Json) -> object:
    selector = without(service["spec"].get("selector") or {}, (marks.MANAGED,))
    return selector, is_headless(service), bool(service["spec"].get("publishNotReadyAddresses"))


def _ports(service: Json) -> set[tuple[object, ...]]:
    return {
        (port["port"], port.get("protocol", "TCP"), port.get("targetPort") or port["port"])
        for port in service["spec"].get("ports") or ()
    }
