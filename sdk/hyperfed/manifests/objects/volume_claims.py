"""Models and validates the PersistentVolumeClaim, which outlasts the jobs that name it."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from hyperfed import registry
from hyperfed.errors import Problem
from hyperfed.jsontypes import Json
from hyperfed.manifests.objects.selection import LabelSelector
from hyperfed.manifests.parsing.plain import mapping_at
from hyperfed.manifests.validation import labels
from hyperfed.manifests.validation.fields import Manifest, Model, Quantity, Reference, Text
from hyperfed.manifests.validation.report import Report
from hyperfed.manifests.validation.schema import Schema
from hyperfed.quantity import parse_quantity

_AccessMode = Literal["ReadWriteOnce", "ReadOnlyMany", "ReadWriteMany", "ReadWriteOncePod"]
_BINDING_NOTES = ("pv.kubernetes.io/", "volume.kubernetes.io/")


class Storage(Model):
    storage: Quantity


class VolumeResources(Model):
    requests: Storage
    limits: Storage | None = None


class DataSource(Model):
    api_group: str | None = None
    kind: Text
    name: Text


class DataSourceRef(DataSource):
    namespace: str | None = None


class PersistentVolumeClaimSpec(Model):
    access_modes: Annotated[list[_AccessMode], Field(min_length=1)]
    resources: VolumeResources
    storage_class_name: Reference | None = None
    volume_mode: Literal["Filesystem", "Block"] | None = None
    volume_name: str | None = None
    volume_attributes_class_name: Reference | None = None
    selector: LabelSelector | None = None
    data_source: DataSource | None = None
    data_source_ref: DataSourceRef | None = None


class PersistentVolumeClaim(Manifest):
    api_version: str = registry.VOLUME_CLAIM.api_version
    kind: str = registry.VOLUME_CLAIM.name
    spec: PersistentVolumeClaimSpec


def check_claim_spec(spec: Json, path: str, report: Report) -> None:
    if not report.sound(path):
        return
    labels.check_selector(spec.get("selector", {}), f"{path}.selector", report)
    if parse_quantity(spec["resources"]["requests"]["storage"]) <= 0:
        report.error(f"{path}.resources.requests.storage", "must be more than zero")
    if "ReadWriteOncePod" in (modes := set(spec["accessModes"])) and len(modes) > 1:
        report.error(f"{path}.accessModes", "ReadWriteOncePod goes with no other mode")


def _check(obj: Json, report: Report) -> None:
    # A claim that was read from a cluster says how it was bound there.
    notes = mapping_at(mapping_at(obj, "metadata"), "annotations")
    for key in [key for key in notes if key.startswith(_BINDING_NOTES)]:
        del notes[key]
        if not notes:
            del obj["metadata"]["annotations"]
    check_claim_spec(mapping_at(obj, "spec"), "spec", report)


def edit_problems(old: Json, new: Json) -> Iterator[Problem]:
    """As in Kubernetes, only the size can change. Anything else would take a new volume."""
    for field in {**old["spec"], **new["spec"]}:
        if field != "resources" and old["spec"].get(field) != new["spec"].get(field):
            hint = "use another name, or delete the claim with its data and apply it again"
            yield Problem("can't change; only the claim's size can", f"spec.{field}", hint)


SCHEMA = Schema(PersistentVolumeClaim, _check)
