"""Models and validates the Service, which travels with the jobs whose pods it selects."""

from typing import Annotated, Literal

from pydantic import Field

from hyperfed import registry
from hyperfed.allowance import EXTERNAL_IPS, LOAD_BALANCERS, NODE_PORTS, exposing_annotations
from hyperfed.jsontypes import Json
from hyperfed.manifests.parsing.plain import mapping_at, mappings_at
from hyperfed.manifests.validation import names
from hyperfed.manifests.validation.fields import Labels, Manifest, Model, blank_or
from hyperfed.manifests.validation.metadata import given_name
from hyperfed.manifests.validation.report import Report
from hyperfed.manifests.validation.schema import Schema

_Port = Annotated[int, Field(ge=0, le=65535)]
_Policy = Literal["Cluster", "Local"]
_MOST_LABELS = 64
_EXPOSED = {"NodePort": NODE_PORTS, "LoadBalancer": LOAD_BALANCERS}


class ServicePort(Model):
    port: Annotated[int, Field(ge=1, le=65535)]
    name: Annotated[str, blank_or(names.dns_label)] | None = None
    protocol: Literal["TCP", "UDP", "SCTP"] | None = None
    app_protocol: str | None = None
    target_port: int | str | None = None
    node_port: _Port | None = None


class ServiceSpec(Model):
    selector: Annotated[Labels, Field(max_length=_MOST_LABELS)] | None = None
    ports: list[ServicePort] | None = None
    type: Literal["ClusterIP", "NodePort", "LoadBalancer", "ExternalName"] | None = None
    cluster_ip: str | None = Field(None, alias="clusterIP")
    cluster_ips: list[str] | None = Field(None, alias="clusterIPs")
    external_ips: list[str] | None = Field(None, alias="externalIPs")
    external_name: str | None = None
    external_traffic_policy: _Policy | None = None
    internal_traffic_policy: _Policy | None = None
    traffic_distribution: str | None = None
    health_check_node_port: _Port | None = None
    ip_families: list[Literal["IPv4", "IPv6"]] | None = None
    ip_family_policy: Literal["SingleStack", "PreferDualStack", "RequireDualStack"] | None = None
    allocate_load_balancer_node_ports: bool | None = None
    load_balancer_class: str | None = None
    load_balancer_ip: str | None = Field(None, alias="loadBalancerIP")
    load_balancer_source_ranges: list[str] | None = None
    publish_not_ready_addresses: bool | None = None
    session_affinity: Literal["None", "ClientIP"] | None = None
    session_affinity_config: Json | None = None


class Service(Manifest):
    api_version: str = registry.SERVICE.api_version
    kind: str = registry.SERVICE.name
    spec: ServiceSpec


def _check(obj: Json, report: Report) -> None:
    path, name = given_name(obj)
    if name[:1].isdigit():
        report.error(path, "must start with a letter")
    elif report.sound(path):
        report.expect(path, names.dns_label(name))
    if not report.sound("spec"):
        return
    spec = mapping_at(obj, "spec")
    _settle_address(spec, report)
    _check_ports(spec, report)
    if spec.get("type") == "ExternalName" or not spec.get("selector"):
        message = "selects no pods, so the Service would go to no cluster"
        report.error("spec.selector", message, "create it in the member clusters")
    if privilege := _EXPOSED.get(spec.get("type", "")):
        report.warn("spec.type", f"is ClusterIP in a cluster whose owner doesn't allow {privilege}")
    if spec.get("externalIPs"):
        message = f"are left out in a cluster whose owner doesn't allow {EXTERNAL_IPS}"
        report.warn("spec.externalIPs", message)
    if report.sound("metadata") and (keys := exposing_annotations(obj)):
        which = f"{keys[0]} and {len(keys) - 1} more are" if keys[1:] else f"{keys[0]} is"
        message = f"{which} left out in a cluster whose owner doesn't allow {LOAD_BALANCERS}"
        report.warn("metadata.annotations", message)


def _settle_address(spec: Json, report: Report) -> None:
    listed = spec.pop("clusterIPs", [])
    if (address := spec.pop("clusterIP", "") or next(iter(listed), "")) == "None":
        spec["clusterIP"] = address
        if spec.get("type") in _EXPOSED:
            report.error("spec.clusterIP", f"can't be None in a Service of type {spec['type']}")
    elif address:
        report.warn("spec.clusterIP", "is dropped: each cluster assigns an address of its own")


def _check_ports(spec: Json, report: Report) -> None:
    ports = list(mappings_at(spec, "ports", "spec"))
    if not (ports or "clusterIP" in spec or spec.get("type") == "ExternalName"):
        report.error("spec.ports", "is required, unless clusterIP is None")
    report.unique((f"{path}.name", port["name"]) for path, port in ports if port.get("name"))
    report.unique((path, f"{port['port']}/{port.get('protocol', 'TCP')}") for path, port in ports)
    for path, port in ports:
        if len(ports) > 1 and not port.get("name"):
            report.error(f"{path}.name", "is required where there are several ports")
        if isinstance(target := port.get("targetPort", 0), str):
            report.expect(f"{path}.targetPort", target and names.port_name(target))
        elif not 0 <= target <= 65535:
            report.error(f"{path}.targetPort", "must be between 1 and 65535")
        if port.get("nodePort") and spec.get("type") not in _EXPOSED:
            report.error(f"{path}.nodePort", "needs the type NodePort or LoadBalancer")
        elif port.get("nodePort") and spec["type"] == "LoadBalancer":
            message = f"is left out in a cluster whose owner doesn't allow {NODE_PORTS}"
            report.warn(f"{path}.nodePort", message)


SCHEMA = Schema(Service, _check)
