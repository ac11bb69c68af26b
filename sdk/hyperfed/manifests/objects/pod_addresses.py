"""Validates the pattern of DNS names by which other clusters find a cluster's pods."""

import re

from hyperfed.manifests.validation import names

_OWN_NAME = "{pod}.{service}.{namespace}.svc."
DEFAULT = f"{_OWN_NAME}cluster.local"
_PLACEHOLDER = re.compile(r"\{(pod|service|namespace|cluster)\}")


def host(pattern: str, *, pod: str, service: str, namespace: str, cluster: str) -> str:
    values = {"pod": pod, "service": service, "namespace": namespace, "cluster": cluster}
    return _PLACEHOLDER.sub(lambda found: values[found[1]], pattern or DEFAULT)


def is_own_name(pattern: str) -> bool:
    """Whether it has the form of the name that a kubelet writes into a pod's /etc/hosts."""
    return (pattern or DEFAULT).startswith(_OWN_NAME)


def fault(pattern: str) -> str:
    if not pattern:
        return ""
    if "{pod}" not in pattern:
        return f"must contain {{pod}}, as in {DEFAULT}"
    if names.dns_subdomain(_PLACEHOLDER.sub("a", pattern)):
        return "must be a DNS name, in which {pod}, {service}, {namespace} and {cluster} may stand"
    return ""
