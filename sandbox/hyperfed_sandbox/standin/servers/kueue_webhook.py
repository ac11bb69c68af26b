"""Serves Kueue's admission of jobs to the API servers of the members that run it."""

import base64
from collections.abc import Mapping

import orjson
from aiohttp import web

from hyperfed.jsontypes import Json
from hyperfed_sandbox.standin.kueue import jobs
from hyperfed_sandbox.standin.kueue.manager import Kueue
from hyperfed_sandbox.standin.objects import KINDS
from hyperfed_sandbox.standin.settings import Settings

_OPERATIONS = {"mutating": "CREATE", "validating": "UPDATE"}


def configurations(settings: Settings, member: str, kueue: Kueue) -> dict[str, Json]:
    """The objects that send a member's jobs here, by the path that takes them."""

    def hook(stage: str, kind: str) -> Json:
        api_version, plural = KINDS[kind]
        group, _, version = api_version.rpartition("/")
        rule = {"apiGroups": [group], "apiVersions": [version], "resources": [plural]}
        return {
            "name": f"{stage[0]}{kind.lower()}.kb.io",
            "clientConfig": {
                "url": f"https://127.0.0.1:{settings.port}/{member}/kueue/{kind}",
                "caBundle": base64.b64encode(settings.tls.ca.read_bytes()).decode(),
            },
            "rules": [rule | {"operations": [_OPERATIONS[stage]]}],
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
        }

    return {
        f"/apis/admissionregistration.k8s.io/v1/{stage}webhookconfigurations": {
            "metadata": {"name": "kueue-standin"},
            "webhooks": [hook(stage, kind) for kind in kueue.kinds],
        }
        for stage in _OPERATIONS
    }


def route(kueues: Mapping[str, Kueue]) -> web.RouteDef:
    async def review(request: web.Request) -> web.Response:
        body = orjson.loads(await request.read())
        asked, kueue = body.pop("request"), kueues[request.match_info["member"]]
        answer = _answer(kueue, request.match_info["kind"], asked)
        return web.json_response(body | {"response": answer | {"uid": asked["uid"]}})

    return web.post("/{member}/kueue/{kind}", review)


def _answer(kueue: Kueue, kind: str, asked: Json) -> Json:
    if asked["operation"] == "UPDATE":
        faults = jobs.update_faults(
            *(jobs.Job(kind, asked[key]) for key in ("oldObject", "object"))
        )
        return {"allowed": not faults, "status": {"message": "; ".join(faults)}}
    obj = kueue.with_defaults(kind, asked["namespace"], asked["object"])
    patch = [{"op": "add", "path": f"/{key}", "value": obj[key]} for key in ("metadata", "spec")]
    encoded = base64.b64encode(orjson.dumps(patch)).decode()
    return {"allowed": True, "patchType": "JSONPatch", "patch": encoded}
