"""Validates a step's patch, so that it can be merged into any template."""

from typing import Any

from hyperfed.flows.patching import DIRECTIVE, JOB, TASKS, Keyed, Rules
from hyperfed.jsontypes import Json
from hyperfed.manifests.parsing.plain import mappings_at
from hyperfed.manifests.validation.pod_fields import check_fields
from hyperfed.manifests.validation.report import Report, show


def check_patch(patch: Json, path: str, report: Report) -> None:
    if "jobSpec" in patch and "spec" in patch:
        report.error(path, "takes jobSpec or spec, not both")
    for key in ("jobSpec", "spec"):
        if key in patch:
            for where, task in mappings_at(patch[key], "tasks", f"{path}.{key}"):
                _check_types(task.get("template", {}), f"{where}.template", report)
            if report.sound(f"{path}.{key}"):
                _check_keys(patch[key], JOB, f"{path}.{key}", report)


class _Partial(Report):
    """Passes faults on, except for `$patch` and for missing fields, which the template may have."""

    def __init__(self, report: Report) -> None:
        super().__init__()
        self._report = report

    def malformed(self, path: str, message: str, hint: str = "") -> None:
        if message != "is required":
            self._report.malformed(path, message, hint)

    def error(self, path: str, message: str, hint: str = "") -> None:
        self._report.error(path, message, hint)

    def warn(self, path: str, message: str, hint: str = "") -> None:
        if not path.endswith(f"[{DIRECTIVE}]"):
            self._report.warn(path, message, hint)

    @property
    def full_of_warnings(self) -> bool:
        return self._report.full_of_warnings


def _check_types(template: Json, path: str, report: Report) -> None:
    check_fields(template, "PodTemplateSpec", path, _Partial(report))


def _check_keys(patch: Json, rules: Rules, path: str, report: Report) -> None:
    for key, value in patch.items():
        rule = rules.get(key)
        if key == DIRECTIVE:
            report.error(path, f"{DIRECTIVE} works only in an entry of a list that is merged")
        elif isinstance(rule, Keyed):
            _check_entries(value, rule, f"{path}.{key}", report)
        elif rule is not None:
            _check_keys(value, rule, f"{path}.{key}", report)


def _check_entries(entries: list[Json], rule: Keyed, path: str, report: Report) -> None:
    field = rule.fields[0]
    # A toleration without a key matches every taint, and a lone task means the template's only one.
    optional = field == "key" or (rule is TASKS and len(entries) == 1)
    identities: list[tuple[str, Any]] = []
    for index, entry in enumerate(entries):
        where = f"{path}[{index}]"
        if not optional and not any(map(entry.get, rule.fields)):
            report.error(where, *_nameless(entry, entries[index - 1] if index else {}, rule))
        elif len(rule.keys[0]) == 1 and field in entry:
            identities.append((f"{where}.{field}", entry[field]))
        if entry.get(DIRECTIVE, "delete") != "delete":
            report.error(where, f"{DIRECTIVE} can only be delete")
        if rule.inner is not None:
            rest = {key: value for key, value in entry.items() if key != DIRECTIVE}
            _check_keys(rest, rule.inner, where, report)
    report.unique(identities)


def _nameless(entry: Json, previous: Json, rule: Keyed) -> tuple[str, str]:
    name = previous.get(rule.fields[0])
    if name and entry and not entry.keys() & previous.keys():
        message = f"the {rule.what} {show(name)} is split over two list items"
        return message, f"remove the dash before {show(next(iter(entry)))}"
    return f"needs its {' or '.join(rule.fields)}, by which it is merged into the template", ""
