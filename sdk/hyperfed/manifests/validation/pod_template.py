"""Checks a pod template by Kubernetes' rules.

Each part is checked on its own once its types are sound, so that one fault hides no other.
"""

from collections.abc import Callable, Collection
from ipaddress import ip_address
from typing import Any

from hyperfed.jsontypes import Json
from hyperfed.manifests.parsing.plain import mapping_at, mappings_at
from hyperfed.manifests.validation import containers, labels, names
from hyperfed.manifests.validation.fields import Model
from hyperfed.manifests.validation.pod_fields import check_fields, known_fields
from hyperfed.manifests.validation.report import Report
from hyperfed.manifests.validation.topology import check_topology
from hyperfed.pods import PREFERRED, REQUIRED

_CHOICES = {
    "restartPolicy": ("Always", "OnFailure", "Never"),
    "dnsPolicy": ("ClusterFirst", "ClusterFirstWithHostNet", "Default", "None"),
    "preemptionPolicy": ("PreemptLowerPriority", "Never"),
}
_NAMES = {
    "hostname": names.dns_label,
    "subdomain": names.dns_label,
    "nodeName": names.dns_subdomain,
    "serviceAccount": names.dns_subdomain,
    "serviceAccountName": names.dns_subdomain,
    "priorityClassName": names.dns_subdomain,
    "runtimeClassName": names.dns_subdomain,
}
_VOLUME_TARGETS = {
    "configMap": "name",
    "secret": "secretName",
    "persistentVolumeClaim": "claimName",
    "hostPath": "path",
}
_NODE_OPERATORS = (*labels.SET_OPERATORS, "Gt", "Lt")


def check_template_at(
    owner: Json,
    field: str,
    path: str,
    report: Report,
    model: type[Model],
    claims: Collection[str] = (),
) -> None:
    """Check the template under `field`, if there is one. `model` is that of its owner."""
    if isinstance(template := owner.get(field), dict):
        outer = {item.alias or name: None for name, item in model.model_fields.items()}
        check_template(template, f"{path}.{field}", report, (outer,), claims)


def check_template(
    template: Json, path: str, report: Report, outer: tuple[Json, ...], claims: Collection[str] = ()
) -> None:
    """Check a template. `outer` has the fields of the levels above, for indentation hints.

    `claims` names the volumes that an operator adds.
    """
    if "containers" in template and "containers" not in mapping_at(template, "spec"):
        _check_outdented(template, path, report, claims)
        return
    check_fields(template, "PodTemplateSpec", path, report, outer)
    if "metadata" in template and report.sound(where := f"{path}.metadata"):
        metadata = template["metadata"]
        labels.check_labels(metadata.get("labels", {}), f"{where}.labels", report)
        labels.check_annotations(metadata.get("annotations", {}), f"{where}.annotations", report)
        check_topology(metadata.get("annotations", {}), f"{where}.annotations", report)
    path += ".spec"
    if "spec" not in template:
        report.malformed(path, "is required")
    _check_spec(mapping_at(template, "spec"), path, report, claims)


def _check_outdented(template: Json, path: str, report: Report, claims: Collection[str]) -> None:
    """Check pod fields that were indented too little, so that this slip hides no other."""
    strays = {key: value for key, value in template.items() if key in known_fields("PodSpec")}
    message = f"{' and '.join(strays)} belong{'s' * (len(strays) == 1)} under spec"
    report.error(f"{path}.{next(iter(strays))}", message, "is this indented too little?")
    check_pod_spec(strays, path, report, claims)
    report.distrust(f"{path}.spec")


def check_pod_spec(spec: Json, path: str, report: Report, claims: Collection[str] = ()) -> None:
    check_fields(spec, "PodSpec", path, report)
    _check_spec(spec, path, report, claims)


def check_partial_spec(spec: Json, path: str, report: Report) -> None:
    """Check a spec that is to be merged with another, and so may lack images and volumes."""
    whole = {"containers": [{"name": "placeholder"}]} | spec
    used: list[str] = []
    for field in ("initContainers", "containers"):
        if isinstance(items := whole.get(field), list):
            whole[field] = [{"image": "any"} | c if isinstance(c, dict) else c for c in items]
    for _, container in _containers(whole, path):
        for field in ("volumeMounts", "volumeDevices"):
            used += (str(use.get("name")) for _, use in mappings_at(container, field, ""))
    check_pod_spec(whole, path, report, used)


def _check_spec(spec: Json, path: str, report: Report, claims: Collection[str]) -> None:
    _check_containers(spec, path, report, claims)
    for field, value in spec.items():
        if field in _NAMES and value and isinstance(value, str):
            report.expect(f"{path}.{field}", _NAMES[field](value))
        elif field in _CHOICES and isinstance(value, str):
            report.one_of(f"{path}.{field}", value, _CHOICES[field])
        elif field in _PARTS and report.sound(f"{path}.{field}"):
            _PARTS[field](value, f"{path}.{field}", report)
    if report.sound(path):
        _check_whole(spec, path, report)


def _containers(spec: Json, path: str) -> list[tuple[str, Json]]:
    return [*mappings_at(spec, "initContainers", path), *mappings_at(spec, "containers", path)]


def _check_containers(spec: Json, path: str, report: Report, claims: Collection[str]) -> None:
    if spec.get("containers") == []:
        report.error(f"{path}.containers", "must not be empty")
    volumes = None
    if report.sound(f"{path}.volumes"):
        volumes = {volume["name"] for volume in spec.get("volumes", ())}.union(claims)
    named = []
    for where, container in _containers(spec, path):
        if "resources" in container and report.sound(f"{where}.resources"):
            containers.check_resources(container["resources"], f"{where}.resources", report)
        if report.sound(where):
            containers.check_container(container, where, report)
            named.append((f"{where}.name", container["name"]))
            if volumes is not None:
                containers.check_mounts(container, where, volumes, report)
    report.unique(named)


def _check_whole(spec: Json, path: str, report: Report) -> None:
    if spec.get("ephemeralContainers"):
        report.error(f"{path}.ephemeralContainers", "can't be set in a template")
    if not 1 <= spec.get("activeDeadlineSeconds", 1) < 2**31:
        report.error(f"{path}.activeDeadlineSeconds", "must be at least 1, and below 2**31")
    _check_dns(spec, path, report)
    for where, container in mappings_at(spec, "initContainers", path):
        for field in (*containers.PROBES, "lifecycle"):
            if field in container and container.get("restartPolicy") != "Always":
                report.error(f"{where}.{field}", "needs restartPolicy: Always in an init container")
    report.unique(
        (
            f"{where}.hostPort",
            (port.get("hostIP", ""), port["hostPort"], port.get("protocol", "TCP")),
        )
        for outer, container in mappings_at(spec, "containers", path)
        for where, port in mappings_at(container, "ports", outer)
        if port.get("hostPort")
    )
    if spec.get("hostNetwork"):
        for outer, container in _containers(spec, path):
            for where, port in mappings_at(container, "ports", outer):
                if port.get("hostPort", 0) not in (0, port["containerPort"]):
                    report.error(f"{where}.hostPort", "must equal containerPort under hostNetwork")


def _check_dns(spec: Json, path: str, report: Report) -> None:
    servers = spec.get("dnsConfig", {}).get("nameservers", ())
    if spec.get("dnsPolicy") == "None" and not servers:
        report.error(f"{path}.dnsPolicy", "None needs dnsConfig.nameservers")
    for index, server in enumerate(servers):
        try:
            ip_address(server)
        except ValueError:
            report.error(f"{path}.dnsConfig.nameservers[{index}]", "must be an IP address")


def _check_volumes(volumes: list[Json], path: str, report: Report) -> None:
    for index, volume in enumerate(volumes):
        where = f"{path}[{index}]"
        report.expect(f"{where}.name", names.dns_label(volume["name"]))
        sources = [key for key in volume if key != "name" and key in known_fields("Volume")]
        if len(sources) > 1:
            report.error(where, f"has more than one source: {', '.join(sources)}")
        for source, field in _VOLUME_TARGETS.items():
            if source in volume and not volume[source].get(field):
                report.error(f"{where}.{source}.{field}", "is required")
        for source in sources:
            if not 0 <= volume[source].get("defaultMode", 0) <= 0o777:
                hint = "an octal number starts with 0, like 0644"
                report.error(f"{where}.{source}.defaultMode", "must be from 0 to 0777", hint)
    report.unique((f"{path}[{i}].name", volume["name"]) for i, volume in enumerate(volumes))


def _check_tolerations(tolerations: list[Json], path: str, report: Report) -> None:
    for index, item in enumerate(tolerations):
        labels.check_toleration(item, f"{path}[{index}]", report)
        if not item.get("key") and item.get("operator") != "Exists":
            report.error(f"{path}[{index}].operator", "must be Exists when there is no key")


def _check_affinity(affinity: Json, path: str, report: Report) -> None:
    where, rules = f"{path}.nodeAffinity", affinity.get("nodeAffinity", {})
    if REQUIRED in rules and not rules[REQUIRED]["nodeSelectorTerms"]:
        report.error(f"{where}.{REQUIRED}.nodeSelectorTerms", "must not be empty")
    required = mappings_at(rules.get(REQUIRED, {}), "nodeSelectorTerms", f"{where}.{REQUIRED}")
    for place, term in required:
        _check_node_term(term, place, report)
        for inner, item in mappings_at(term, "matchExpressions", place):
            labels.check_values(item, inner, names.label_value, report)
    for place, term in _preferred(rules, "preference", where, report):
        _check_node_term(term, place, report)
    for kind in ("podAffinity", "podAntiAffinity"):
        where, rules = f"{path}.{kind}", affinity.get(kind, {})
        preferred = _preferred(rules, "podAffinityTerm", where, report)
        for place, term in (*mappings_at(rules, REQUIRED, where), *preferred):
            _check_pod_term(term, place, report)


def _preferred(rules: Json, field: str, path: str, report: Report) -> list[tuple[str, Json]]:
    terms = []
    for where, item in mappings_at(rules, PREFERRED, path):
        if not 1 <= item["weight"] <= 100:
            report.error(f"{where}.weight", "must be from 1 to 100")
        terms.append((f"{where}.{field}", item[field]))
    return terms


def _check_node_term(term: Json, path: str, report: Report) -> None:
    for where, item in mappings_at(term, "matchExpressions", path):
        labels.check_requirement(item, where, _NODE_OPERATORS, report)
    for where, item in mappings_at(term, "matchFields", path):
        labels.check_requirement(item, where, ("In", "NotIn"), report)
        labels.check_values(item, where, names.dns_subdomain, report)
        if item["key"] != "metadata.name" or len(item.get("values", ())) > 1:
            report.error(where, "can only compare metadata.name with one value")


def _check_pod_term(term: Json, path: str, report: Report) -> None:
    report.expect(f"{path}.topologyKey", names.label_key(term["topologyKey"]))
    labels.check_selector(term.get("labelSelector", {}), f"{path}.labelSelector", report)
    labels.check_selector(
        mapping_at(term, "namespaceSelector"), f"{path}.namespaceSelector", report
    )


def _check_spread(constraints: list[Json], path: str, report: Report) -> None:
    for index, item in enumerate(constraints):
        where = f"{path}[{index}]"
        if item["maxSkew"] < 1:
            report.error(f"{where}.maxSkew", "must be at least 1")
        for field in ("topologyKey", "whenUnsatisfiable"):
            if not item[field]:
                report.error(f"{where}.{field}", "must not be empty")
        choices = ("DoNotSchedule", "ScheduleAnyway")
        report.one_of(f"{where}.whenUnsatisfiable", item["whenUnsatisfiable"], choices)
        labels.check_selector(item.get("labelSelector", {}), f"{where}.labelSelector", report)


def _check_pod_resources(resources: Json, path: str, report: Report) -> None:
    named = (*resources.get("requests", ()), *resources.get("limits", ()))
    if any(name not in ("cpu", "memory") and not name.startswith("hugepages-") for name in named):
        message = "a pod's own resources are cpu, memory and hugepages"
        report.error(path, message, "ask for any other in a container")
    else:
        containers.check_resources(resources, path, report)


_PARTS: dict[str, Callable[[Any, str, Report], None]] = {
    "affinity": _check_affinity,
    "nodeSelector": labels.check_labels,
    "resources": _check_pod_resources,
    "securityContext": containers.check_security,
    "tolerations": _check_tolerations,
    "topologySpreadConstraints": _check_spread,
    "volumes": _check_volumes,
}
