"""Works out a container's environment variables and command line, as a kubelet does."""

import base64
import re
from collections.abc import Iterator, Mapping

from hyperfed.jsontypes import Json
from hyperfed.quantity import parse_quantity

Source = tuple[str, str]
"""The kind and name of a ConfigMap or Secret."""

_REFERENCE = re.compile(r"\$\$|\$\(([^)]*)\)")
_ENTRY = re.compile(r"metadata\.(labels|annotations)\['(.*)'\]")
_KINDS = {"configMap": "ConfigMap", "secret": "Secret"}


class MissingError(Exception):
    """The container can't start until something exists."""


def sources(container: Json) -> Iterator[Source]:
    for word, kind in _KINDS.items():
        refs = [item.get(f"{word}Ref") for item in container.get("envFrom", ())]
        refs += [v.get("valueFrom", {}).get(f"{word}KeyRef") for v in container.get("env", ())]
        yield from ((kind, ref["name"]) for ref in refs if ref)


def variables(pod: Json, container: Json, objects: Mapping[Source, Json]) -> dict[str, str]:
    found: dict[str, str] = {}
    for item in container.get("envFrom", ()):
        for word, kind in _KINDS.items():
            if ref := item.get(f"{word}Ref"):
                data = _data(kind, ref, objects)
                found |= {item.get("prefix", "") + key: value for key, value in data.items()}
    for variable in container.get("env", ()):
        if not (source := variable.get("valueFrom")):
            found[variable["name"]] = expand(variable.get("value", ""), found)
        elif (value := _value_from(source, pod, container, objects)) is not None:
            found[variable["name"]] = value
    return found


def command_line(container: Json, known: Mapping[str, str]) -> list[str]:
    return [expand(word, known) for word in (*container["command"], *container.get("args", ()))]


def expand(text: str, known: Mapping[str, str]) -> str:
    """`$(NAME)` is its value, if it has one, and `$$` is a dollar sign."""
    return _REFERENCE.sub(lambda m: "$" if m[1] is None else known.get(m[1], m[0]), text)


def _data(kind: str, ref: Json, objects: Mapping[Source, Json]) -> dict[str, str]:
    obj = objects.get((kind, ref["name"]))
    if obj is None and not ref.get("optional"):
        raise MissingError(f"{kind} {ref['name']}")
    data: dict[str, str] = (obj or {}).get("data") or {}
    if kind == "Secret":
        return {k: base64.b64decode(v).decode(errors="surrogateescape") for k, v in data.items()}
    return data


def _value_from(
    source: Json, pod: Json, container: Json, objects: Mapping[Source, Json]
) -> str | None:
    for word, kind in _KINDS.items():
        if ref := source.get(f"{word}KeyRef"):
            value = _data(kind, ref, objects).get(ref["key"])
            if value is None and not ref.get("optional"):
                raise MissingError(f"the key {ref['key']} in {kind} {ref['name']}")
            return value
    if ref := source.get("fieldRef"):
        return _field(pod, ref["fieldPath"])
    if ref := source.get("resourceFieldRef"):
        named = (c for c in pod["spec"]["containers"] if c["name"] == ref.get("containerName"))
        side, _, resource = ref["resource"].partition(".")
        amount = next(named, container).get("resources", {}).get(side, {}).get(resource, 0)
        divisor = parse_quantity(ref.get("divisor", 0)) or parse_quantity(1)
        return str(-(-parse_quantity(amount) // divisor))
    return None


def _field(pod: Json, path: str) -> str:
    if entry := _ENTRY.fullmatch(path):
        return str(pod["metadata"].get(entry[1], {}).get(entry[2], ""))
    if path.startswith("status.hostIP"):
        return "127.0.0.1"
    part, _, name = path.replace("podIPs", "podIP").partition(".")
    return str(pod.get(part, {}).get(name, ""))
