"""Checks labels, selectors and tolerations, for both pods and policies."""

from collections.abc import Callable, Collection, Mapping

from hyperfed.jsontypes import Json
from hyperfed.manifests.parsing.plain import mappings_at
from hyperfed.manifests.validation import names
from hyperfed.manifests.validation.report import Report, at

SET_OPERATORS = ("In", "NotIn", "Exists", "DoesNotExist")
_EFFECTS = ("NoSchedule", "PreferNoSchedule", "NoExecute")
_MAX_ANNOTATION_BYTES = 256 * 1024


def check_labels(labels: Mapping[str, str], path: str, report: Report) -> None:
    for key, value in labels.items():
        report.expect(at(path, key), names.label_key(key) or names.label_value(value))


def check_annotations(annotations: Mapping[str, str], path: str, report: Report) -> None:
    for key in annotations:
        report.expect(at(path, key), names.annotation_key(key))
    size = sum(len((key + value).encode()) for key, value in annotations.items())
    if size > _MAX_ANNOTATION_BYTES:
        report.error(path, f"{size:,} bytes are over Kubernetes' limit of 256 KiB")


def check_requirement(item: Json, path: str, operators: Collection[str], report: Report) -> None:
    report.expect(f"{path}.key", names.label_key(item["key"]))
    operator, values = item["operator"], item.get("values", [])
    if not operator:
        report.error(f"{path}.operator", "is required")
    elif operator not in operators:
        report.one_of(f"{path}.operator", operator, operators)
    elif operator in ("In", "NotIn") and not values:
        report.error(f"{path}.values", f"{operator} needs at least one value")
    elif operator in ("Exists", "DoesNotExist") and values:
        report.error(f"{path}.values", f"{operator} takes no values")
    elif operator in ("Gt", "Lt") and len(values) != 1:
        report.error(f"{path}.values", f"{operator} needs exactly one value")


def check_selector(selector: Json, path: str, report: Report) -> None:
    check_labels(selector.get("matchLabels", {}), f"{path}.matchLabels", report)
    for where, item in mappings_at(selector, "matchExpressions", path):
        check_requirement(item, where, SET_OPERATORS, report)
        check_values(item, where, names.label_value, report)


def check_values(item: Json, path: str, rule: Callable[[str], str], report: Report) -> None:
    for index, value in enumerate(item.get("values", ())):
        report.expect(f"{path}.values[{index}]", rule(value))


def check_toleration(item: Json, path: str, report: Report) -> None:
    if item.get("key"):
        report.expect(f"{path}.key", names.label_key(item["key"]))
    report.one_of(f"{path}.operator", item.get("operator"), ("Equal", "Exists"))
    report.one_of(f"{path}.effect", item.get("effect"), _EFFECTS)
    if item.get("operator") == "Exists" and item.get("value"):
        report.error(f"{path}.value", "Exists takes no value")
    else:
        report.expect(f"{path}.value", names.label_value(item.get("value", "")))
    if "tolerationSeconds" in item and item.get("effect") != "NoExecute":
        report.error(f"{path}.tolerationSeconds", "needs effect: NoExecute")
