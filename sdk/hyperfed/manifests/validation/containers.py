"""Checks a container by Kubernetes' rules, once its fields are known to have the right types."""

import re
from collections.abc import Collection

from hyperfed.jsontypes import Json
from hyperfed.manifests.parsing.plain import mappings_at
from hyperfed.manifests.validation import names
from hyperfed.manifests.validation.report import Report, at, did_you_mean, show
from hyperfed.quantity import UNIT, is_extended, parse_quantity

_ENV_NAME = re.compile("[ -<>-~]+")
_ENV_FIELD = re.compile(
    r"metadata\.(name|namespace|uid|(labels|annotations)\['.+'\])"
    r"|spec\.(nodeName|host|serviceAccountName)|status\.(host|pod)IPs?"
)
PROBES = ("livenessProbe", "readinessProbe", "startupProbe")
_HANDLERS = ("exec", "httpGet", "tcpSocket", "grpc", "sleep")
_CHOICES = {
    "imagePullPolicy": ("Always", "IfNotPresent", "Never"),
    "terminationMessagePolicy": ("File", "FallbackToLogsOnError"),
    "restartPolicy": ("Always", "OnFailure", "Never"),
}
_MAX_PORT = 65535


def check_container(container: Json, path: str, report: Report) -> None:
    report.expect(f"{path}.name", names.dns_label(container["name"]))
    image = container.get("image", "")
    if not image:
        report.error(f"{path}.image", "is required")
    elif image != image.strip():
        report.error(f"{path}.image", "must not start or end with white space")
    for field, choices in _CHOICES.items():
        if field in container:
            report.one_of(f"{path}.{field}", container[field], choices)
    _check_env(container, path, report)
    _check_ports(container, path, report)
    for field in PROBES:
        if field in container:
            _check_probe(container[field], f"{path}.{field}", report)
    for hook in ("postStart", "preStop"):
        if hook in container.get("lifecycle", ()):
            _check_handler(container["lifecycle"][hook], f"{path}.lifecycle.{hook}", report)
    check_security(container.get("securityContext", {}), f"{path}.securityContext", report)


def check_security(context: Json, path: str, report: Report) -> None:
    for field in ("runAsUser", "runAsGroup", "fsGroup"):
        if context.get(field, 0) < 0:
            report.error(f"{path}.{field}", "must not be negative")
    if context.get("privileged") and context.get("allowPrivilegeEscalation") is False:
        report.error(f"{path}.allowPrivilegeEscalation", "can't be false when privileged is true")


def check_resources(resources: Json, path: str, report: Report) -> None:
    """Check the resources, and give each accelerator both a request and a limit."""
    requests, limits = resources.get("requests", {}), resources.get("limits", {})
    for name, value in (limits | requests).items():
        where = at(f"{path}.{'requests' if name in requests else 'limits'}", name)
        if fault := names.container_resource(name):
            report.error(where, fault)
            continue
        request, limit = parse_quantity(value), parse_quantity(limits.get(name, value))
        extended = is_extended(name)
        if request != limit and (extended or name.startswith("hugepages-")):
            report.error(where, f"the request of {value} must equal the limit of {limits[name]}")
        elif request > limit:
            report.error(where, f"the request of {value} is above the limit of {limits[name]}")
        elif extended and request % UNIT:
            report.unrunnable(where, f"must be a whole number, not {value}")
        elif name.startswith("hugepages-") and name not in limits:
            report.error(where, "needs an equal limit")
        elif extended:
            if name not in limits:
                report.warn(where, "has no limit, which Kubernetes needs; it gets an equal one")
            limits.setdefault(name, value)
            requests.setdefault(name, value)
            resources.update(limits=limits, requests=requests)


def check_mounts(container: Json, path: str, volumes: Collection[str], report: Report) -> None:
    mounts = list(mappings_at(container, "volumeMounts", path))
    for where, mount in (*mounts, *mappings_at(container, "volumeDevices", path)):
        if mount["name"] not in volumes:
            hint = did_you_mean(mount["name"], volumes) or "declare it under the pod's volumes"
            report.error(f"{where}.name", f"there is no volume {show(mount['name'])}", hint)
    for where, mount in mounts:
        if not mount["mountPath"]:
            report.error(f"{where}.mountPath", "must not be empty")
        if mount.get("subPath") and mount.get("subPathExpr"):
            report.error(f"{where}.subPathExpr", "can't stand beside subPath")
        inner = mount.get("subPath", "")
        if inner.startswith("/") or ".." in inner.split("/"):
            report.error(f"{where}.subPath", "must be a relative path without '..'")
        propagations = ("None", "HostToContainer", "Bidirectional")
        report.one_of(f"{where}.mountPropagation", mount.get("mountPropagation"), propagations)
    report.unique((f"{where}.mountPath", mount["mountPath"]) for where, mount in mounts)


def _check_env(container: Json, path: str, report: Report) -> None:
    for where, variable in mappings_at(container, "env", path):
        if not _ENV_NAME.fullmatch(variable["name"]):
            report.error(f"{where}.name", "must be printable ASCII without '='")
        if "valueFrom" in variable:
            if variable.get("value"):
                report.error(f"{where}.valueFrom", "can't stand beside a value")
            _check_env_source(variable["valueFrom"], f"{where}.valueFrom", report)
    for where, source in mappings_at(container, "envFrom", path):
        kinds = [kind for kind in ("configMapRef", "secretRef") if kind in source]
        if len(kinds) != 1:
            report.error(where, "needs exactly one of configMapRef and secretRef")
        for kind in kinds:
            report.expect(f"{where}.{kind}.name", names.dns_subdomain(source[kind].get("name", "")))


def _check_env_source(source: Json, path: str, report: Report) -> None:
    if len(source) != 1:
        report.error(path, "needs exactly one source, such as fieldRef or secretKeyRef")
    for kind in ("configMapKeyRef", "secretKeyRef"):
        if kind in source:
            report.expect(f"{path}.{kind}.name", names.dns_subdomain(source[kind].get("name", "")))
            report.expect(f"{path}.{kind}.key", names.data_key(source[kind]["key"]))
    if "fieldRef" in source and not _ENV_FIELD.fullmatch(field := source["fieldRef"]["fieldPath"]):
        hint = "try metadata.name, metadata.labels['KEY'], spec.nodeName or status.podIP"
        report.error(f"{path}.fieldRef.fieldPath", f"{show(field)} can't go into a variable", hint)


def _port(port: int | str) -> str:
    if isinstance(port, str):
        return names.port_name(port)
    return "" if 1 <= port <= _MAX_PORT else f"must be from 1 to {_MAX_PORT}, not {port}"


def _check_ports(container: Json, path: str, report: Report) -> None:
    ports = list(mappings_at(container, "ports", path))
    for where, port in ports:
        report.expect(f"{where}.containerPort", _port(port["containerPort"]))
        report.one_of(f"{where}.protocol", port.get("protocol"), ("TCP", "UDP", "SCTP"))
        for field in ("hostPort", "name"):
            if port.get(field):
                report.expect(f"{where}.{field}", _port(port[field]))
    report.unique((f"{where}.name", port["name"]) for where, port in ports if port.get("name"))


def _check_handler(handler: Json, path: str, report: Report) -> None:
    kinds = [kind for kind in _HANDLERS if kind in handler]
    if len(kinds) != 1:
        report.error(path, "needs exactly one action, such as exec, httpGet or tcpSocket")
    for kind in ("httpGet", "tcpSocket", "grpc"):
        if kind in handler:
            report.expect(f"{path}.{kind}.port", _port(handler[kind]["port"]))
    if "exec" in handler and not handler["exec"].get("command"):
        report.error(f"{path}.exec.command", "is required")


def _check_probe(probe: Json, path: str, report: Report) -> None:
    _check_handler(probe, path, report)
    for field, value in probe.items():
        if field.endswith(("Seconds", "Threshold")) and isinstance(value, int) and value < 0:
            report.error(at(path, field), "must not be negative")
    if not path.endswith("readinessProbe") and probe.get("successThreshold", 1) > 1:
        report.error(f"{path}.successThreshold", "must be 1, except in a readinessProbe")
