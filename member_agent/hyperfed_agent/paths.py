"""Builds the URL path of an object in the Kubernetes API."""

from urllib.parse import quote

from hyperfed_agent.core.model import Ref


def path_of(ref: Ref, plural: str | None = None) -> str:
    root = "/apis" if "/" in ref.api_version else "/api"
    scope = f"/namespaces/{quote(ref.namespace, safe='')}" if ref.namespace else ""
    plural = plural or _plural(ref.kind.lower())
    name = f"/{quote(ref.name, safe='')}" if ref.name else ""
    return f"{root}/{ref.api_version}{scope}/{plural}{name}"


def _plural(kind: str) -> str:
    if kind.endswith("policy"):
        return kind.removesuffix("y") + "ies"
    return kind + ("es" if kind.endswith("s") else "s")
