"""Models and validates the Kubernetes objects that are copied to a member along with a job."""

import base64
from typing import Annotated, Literal

import orjson
from pydantic import Field

from hyperfed import registry
from hyperfed.jsontypes import Json
from hyperfed.manifests.parsing.plain import mapping_at
from hyperfed.manifests.validation import names
from hyperfed.manifests.validation.fields import Int32, Manifest, Model
from hyperfed.manifests.validation.metadata import given_name
from hyperfed.manifests.validation.report import Report, at, wrong_type

HIDDEN = "<hidden>"
"""Stands for a Secret's value in what the hub returns. It is refused as a value."""
_NOT_A_VALUE = f"{HIDDEN} only stands for a value; give the value itself"
_SECRET_KEYS = {
    "kubernetes.io/dockerconfigjson": (".dockerconfigjson",),
    "kubernetes.io/dockercfg": (".dockercfg",),
    "kubernetes.io/tls": ("tls.crt", "tls.key"),
    "kubernetes.io/ssh-auth": ("ssh-privatekey",),
}


class ConfigMap(Manifest):
    api_version: str = registry.CONFIG_MAP.api_version
    kind: str = registry.CONFIG_MAP.name
    data: dict[str, str] | None = None
    binary_data: dict[str, str] | None = None
    immutable: bool | None = None


class Secret(Manifest):
    api_version: str = registry.SECRET.api_version
    kind: str = registry.SECRET.name
    type: str | None = None
    data: dict[str, str] | None = Field(default=None, repr=False)
    string_data: dict[str, str] | None = Field(default=None, repr=False)
    immutable: bool | None = None


class LocalReference(Model):
    name: str


class ObjectReference(LocalReference):
    api_version: str | None = None
    kind: str | None = None
    namespace: str | None = None
    field_path: str | None = None
    resource_version: str | None = None
    uid: str | None = None


class ServiceAccount(Manifest):
    api_version: str = registry.SERVICE_ACCOUNT.api_version
    kind: str = registry.SERVICE_ACCOUNT.name
    secrets: list[ObjectReference] | None = None
    image_pull_secrets: list[LocalReference] | None = None
    automount_service_account_token: bool | None = None


class NamespaceSpec(Model):
    finalizers: list[str] | None = None


class Namespace(Manifest):
    api_version: str = registry.NAMESPACE.api_version
    kind: str = registry.NAMESPACE.name
    spec: NamespaceSpec | None = None


class PriorityClass(Manifest):
    api_version: str = registry.PRIORITY_CLASS.api_version
    kind: str = registry.PRIORITY_CLASS.name
    value: Annotated[Int32, Field(le=1_000_000_000)]
    global_default: bool | None = None
    description: str | None = None
    preemption_policy: Literal["PreemptLowerPriority", "Never"] | None = None


def _decode(text: str) -> bytes | None:
    try:
        return base64.b64decode(text.replace("\n", "").replace("\r", ""), validate=True)
    except ValueError:
        return None


def check_config_map(obj: Json, report: Report) -> None:
    data = mapping_at(obj, "data")
    for key in data:
        report.expect(at("data", key), names.data_key(key))
    for key, value in mapping_at(obj, "binaryData").items():
        path = at("binaryData", key)
        report.expect(path, names.data_key(key))
        if key in data:
            report.error(path, "is a key of data too")
        if isinstance(value, str) and _decode(value) is None:
            report.error(path, "must be base64")


def screen_secret(obj: Json, report: Report) -> None:
    """Take out faulty entries before any path can show their keys.

    With a colon or a space misplaced, a key holds part of the value.
    """
    for field in ("data", "stringData"):
        entries = mapping_at(obj, field)
        for number, key in enumerate(list(entries), start=1):
            if fault := names.data_key(key):
                report.malformed(field, f"entry {number}: {fault}")
                del entries[key]
            elif not isinstance(entries[key], str):
                report.malformed(at(field, key), *wrong_type("a string", entries.pop(key)))


def check_secret(obj: Json, report: Report) -> None:
    """Check a Secret, and fold its `stringData` into `data`."""
    if not all(map(report.sound, ("data", "stringData", "type"))):
        return
    data = obj.get("data", {})
    for key, text in obj.pop("stringData", {}).items():
        if text == HIDDEN:
            report.error(at("stringData", key), _NOT_A_VALUE)
        data[key] = base64.b64encode(text.encode()).decode()
        obj["data"] = data
    values = {key: _decode(text) for key, text in data.items()}
    for key, value in values.items():
        if value is None:
            hint = _NOT_A_VALUE if data[key] == HIDDEN else "plain text goes under stringData"
            report.error(at("data", key), "must be base64", hint)
    _check_secret_type(obj, values, report)


def _check_secret_type(obj: Json, values: dict[str, bytes | None], report: Report) -> None:
    kind = obj.get("type", "")
    for key in _SECRET_KEYS.get(kind, ()):
        if key not in values:
            report.error("type", f"{kind} needs the key {key}")
        elif key.startswith(".docker") and values[key] is not None and not _is_object(values[key]):
            report.error(at("data", key), "must hold a JSON object")
    if kind == "kubernetes.io/basic-auth" and not values.keys() & {"username", "password"}:
        report.error("type", f"{kind} needs the key username or password")
    owner = "kubernetes.io/service-account.name"
    annotations = mapping_at(mapping_at(obj, "metadata"), "annotations")
    if kind == "kubernetes.io/service-account-token" and not annotations.get(owner):
        report.error("type", f"{kind} needs the annotation {owner}")


def _is_object(data: bytes | None) -> bool:
    try:
        return isinstance(orjson.loads(data or b""), dict)
    except orjson.JSONDecodeError:
        return False


def check_priority_class(obj: Json, report: Report) -> None:
    path, name = given_name(obj)
    if name.startswith("system-"):
        report.error(path, "names that start with system- are Kubernetes' own")
