"""Checks names and amounts by Kubernetes' rules. Each check returns what is wrong, or ""."""

import re

from hyperfed.manifests.validation.report import did_you_mean, show
from hyperfed.quantity import parse_quantity

MAX_LABEL = 63
MAX_SUBDOMAIN = 253

_PART = r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?"
_LABEL = re.compile(_PART)
_SUBDOMAIN = re.compile(rf"{_PART}(?:\.{_PART})*")
_WORD = re.compile(r"[A-Za-z0-9](?:[-\w.]*[A-Za-z0-9])?", re.ASCII)
_DATA_KEY = re.compile(r"(?!\.\.|\.$)[-\w.]{1,253}", re.ASCII)
_PORT_NAME = re.compile(r"(?=.*[a-z])[a-z0-9]+(?:-[a-z0-9]+)*")
_BUILT_IN = ("cpu", "memory", "ephemeral-storage")
_ENDS = "and must start and end with a letter or digit"


def _check(text: str, pattern: re.Pattern[str], longest: int, alphabet: str) -> str:
    if not text:
        return "must not be empty"
    if len(text) > longest:
        return f"{show(text)} has {len(text)} characters, and at most {longest} are allowed"
    return "" if pattern.fullmatch(text) else f"{show(text)} may have only {alphabet}"


def dns_label(text: str) -> str:
    return _check(text, _LABEL, MAX_LABEL, f"lower-case letters, digits and '-', {_ENDS}")


def dns_subdomain(text: str) -> str:
    alphabet = f"lower-case letters, digits, '-' and '.', {_ENDS}"
    return _check(text, _SUBDOMAIN, MAX_SUBDOMAIN, alphabet)


def label_value(text: str) -> str:
    return text and _check(text, _WORD, MAX_LABEL, f"letters, digits, '-', '_' and '.', {_ENDS}")


def label_key(text: str) -> str:
    prefix, slash, name = text.rpartition("/")
    if slash and (fault := dns_subdomain(prefix)):
        return f"the part before the slash: {fault}"
    return label_value(name) if name else "a key must end in a name"


def annotation_key(text: str) -> str:
    return label_key(text.lower() if text.isascii() else text)


def port_name(text: str) -> str:
    return _check(text, _PORT_NAME, 15, "lower-case letters (at least one), digits and single '-'")


def data_key(text: str) -> str:
    """The message leaves the key out, since a mistyped Secret can have a value in its place."""
    if _DATA_KEY.fullmatch(text):
        return ""
    return "a key has up to 253 letters, digits, '-', '_' and '.', and doesn't start with '..'"


def is_resource(name: str) -> bool:
    return name in _BUILT_IN or name.startswith("hugepages-") or "/" in name


def container_resource(name: str) -> str:
    if is_resource(name):
        return label_key(name)
    advice = did_you_mean(name, _BUILT_IN) or "any other needs a domain prefix, like nvidia.com/gpu"
    return f"{show(name)} is not cpu, memory, ephemeral-storage or hugepages-SIZE; {advice}"


def node_resource(name: str) -> str:
    if name in ("pods", "storage") or name.startswith("attachable-volumes-"):
        return label_key(name)
    return container_resource(name)


def quantity(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return "must be a quantity such as 8, 500m or 64Gi"
    try:
        return "must not be negative" if parse_quantity(value) < 0 else ""
    except ValueError as error:
        return str(error)
