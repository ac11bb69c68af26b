"""Validates the Sweep."""

from hyperfed.jsontypes import Json
from hyperfed.manifests.parsing.plain import mapping_at
from hyperfed.manifests.validation import workloads
from hyperfed.manifests.validation.fields import Manifest, Model, Positive
from hyperfed.manifests.validation.pod_template import check_template_at
from hyperfed.manifests.validation.schema import Schema


class SweepSpec(Model):
    trials: Positive
    template: Json


class Sweep(Manifest):
    spec: SweepSpec


def check_sweep(obj, report):
    workloads.check_annotations(obj, report)
    spec = mapping_at(obj, "spec")
    check_template_at(spec, "template", "spec", report, SweepSpec)
    if report.sound("spec.trials"):
        workloads.check_pod_count(spec["trials"], "spec.trials", report)


SCHEMA = Schema(Sweep, check_sweep)
