"""Writes and reads the outline: an annotation with what a definition found in an object.

It holds the object's components, the status rules and the pod selectors. It gives the paths of pod
templates instead of copying them, so that overrides take effect. The format is stored, and must not
change.
"""

from functools import lru_cache

import orjson

from hyperfed import marks
from hyperfed.jsontypes import Json
from hyperfed.kinds.parts import Component, Part, Scale, pod_template, value_at


def encode(root: Component, status_rules: Json, selectors: Json) -> str:
    outline = {"root": _written(root), "status": status_rules, "selectors": selectors}
    return orjson.dumps(outline, option=orjson.OPT_SORT_KEYS).decode()


def _written(component: Component) -> Json:
    data: Json = {"name": component.name, "kind": component.kind}
    if component.scale:
        data["scale"] = list(component.scale)
    if part := component.part:
        data["part"] = {
            "name": part.name,
            "scale": [part.pods, part.minimum, part.maximum],
            "specAt": part.spec_at,
            "metadataAt": part.metadata_at,
            "readable": part.readable,
        }
        for field, path in (("spec", part.spec_at), ("metadata", part.metadata_at)):
            if path is None:
                data["part"][field] = part.template[field]
    return data | {"children": [_written(child) for child in component.children]}


@lru_cache(maxsize=256)
def _parsed(text: str) -> Json:
    outline: Json = orjson.loads(text)
    return outline


def outline_of(obj: Json) -> Json:
    """Return the parsed outline. It is cached, so callers must not change it."""
    return _parsed(obj["metadata"]["annotations"][marks.OUTLINE])


def root_of(obj: Json) -> Component:
    return _component(obj, outline_of(obj)["root"])


def _component(obj: Json, data: Json) -> Component:
    return Component(
        data["name"],
        data["kind"],
        _part(obj, data["part"]) if "part" in data else None,
        tuple(_component(obj, child) for child in data["children"]),
        Scale(*data["scale"]) if "scale" in data else None,
    )


def _part(obj: Json, data: Json) -> Part:
    spec_at, metadata_at = (
        None if data[key] is None else tuple(data[key]) for key in ("specAt", "metadataAt")
    )
    template = pod_template(
        data["metadata"] if metadata_at is None else value_at(obj, metadata_at),
        data["spec"] if spec_at is None else value_at(obj, spec_at),
    )
    now, least, most = data["scale"]
    return Part(data["name"], now, least, template, spec_at, metadata_at, most, data["readable"])
