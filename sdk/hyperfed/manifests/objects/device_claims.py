"""Models and validates the objects by which pods ask for devices through DRA."""

from hyperfed import registry
from hyperfed.jsontypes import Json
from hyperfed.manifests.objects.device_requests import DeviceClaim, check_devices
from hyperfed.manifests.parsing.plain import mapping_at
from hyperfed.manifests.validation.fields import (
    Annotations,
    Count,
    DnsSubdomain,
    Labels,
    Manifest,
    Model,
)
from hyperfed.manifests.validation.report import Report
from hyperfed.manifests.validation.schema import Schema


class ResourceClaimSpec(Model):
    devices: DeviceClaim | None = None


class ResourceClaim(Manifest):
    api_version: str = registry.RESOURCE_CLAIM.api_version
    kind: str = registry.RESOURCE_CLAIM.name
    spec: ResourceClaimSpec


class ClaimMetadata(Model):
    labels: Labels | None = None
    annotations: Annotations | None = None


class ResourceClaimTemplateSpec(Model):
    metadata: ClaimMetadata | None = None
    spec: ResourceClaimSpec


class ResourceClaimTemplate(Manifest):
    api_version: str = registry.RESOURCE_CLAIM_TEMPLATE.api_version
    kind: str = registry.RESOURCE_CLAIM_TEMPLATE.name
    spec: ResourceClaimTemplateSpec


class ChannelTemplate(Model):
    name: DnsSubdomain


class Channel(Model):
    resource_claim_template: ChannelTemplate
    allocation_mode: str | None = None


class ComputeDomainSpec(Model):
    num_nodes: Count | None = None
    channel: Channel


class ComputeDomain(Manifest):
    api_version: str = registry.COMPUTE_DOMAIN.api_version
    kind: str = registry.COMPUTE_DOMAIN.name
    spec: ComputeDomainSpec


def check_claim(obj: Json, report: Report) -> None:
    """Check a claim or a template, and convert it to v1, the only version that members get."""
    spec, path = mapping_at(obj, "spec"), "spec.devices"
    if obj["kind"] == registry.RESOURCE_CLAIM_TEMPLATE.name:
        spec, path = mapping_at(spec, "spec"), "spec.spec.devices"
    devices = mapping_at(spec, "devices")
    check_devices(devices, path, obj["apiVersion"], report)
    if report.errors:
        return
    for request in devices.get("requests", ()) if obj["apiVersion"].endswith("/v1beta1") else ():
        if own := request.keys() - {"name", "firstAvailable"}:
            request["exactly"] = {field: request.pop(field) for field in sorted(own)}
    obj["apiVersion"] = registry.RESOURCE_CLAIM.api_version


CLAIM_SCHEMA = Schema(ResourceClaim, check_claim)
TEMPLATE_SCHEMA = Schema(ResourceClaimTemplate, check_claim)
COMPUTE_DOMAIN_SCHEMA = Schema(ComputeDomain, evolving=True)
