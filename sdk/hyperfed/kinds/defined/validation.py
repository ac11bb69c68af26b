"""Validates what every object of a defined kind has. Only a member knows the rest of its schema."""

from pydantic import ConfigDict

from hyperfed.jsontypes import Json
from hyperfed.manifests.validation.fields import Manifest
from hyperfed.manifests.validation.report import Report, wrong_type
from hyperfed.manifests.validation.schema import Schema


class DefinedWorkload(Manifest):
    model_config = ConfigDict(extra="ignore")


def _check_spec(obj: Json, report: Report) -> None:
    if not isinstance(obj.get("spec", {}), dict):
        report.malformed("spec", *wrong_type("a mapping", obj["spec"]))


SCHEMA = Schema(DefinedWorkload, _check_spec)
