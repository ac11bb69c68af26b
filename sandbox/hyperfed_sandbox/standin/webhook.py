"""Serves Volcano's admission to the members' API servers, and the stand-in's own readiness."""

import base64
import ssl
from collections.abc import Mapping

import orjson
from aiohttp import web

from hyperfed.jsontypes import Json
from hyperfed_sandbox.standin import admission
from hyperfed_sandbox.standin.member import Member
from hyperfed_sandbox.standin.objects import KINDS
from hyperfed_sandbox.standin.settings import Settings

ADMISSION = "sandbox.hyperfed.io/admission"
"""Label. Jobs in a namespace where it is "off" bypass admission."""

_MAX_REVIEW_BYTES = 16 * 1024**2


def configurations(settings: Settings, member: str) -> dict[str, Json]:
    """The objects that send a member's jobs here, by the path that takes them."""
    group, version = KINDS["Job"][0].split("/")
    jobs = {"apiGroups": [group], "apiVersions": [version], "resources": ["jobs"]}
    exempt = {"key": ADMISSION, "operator": "NotIn", "values": ["off"]}
    return {
        f"/apis/admissionregistration.k8s.io/v1/{kind}webhookconfigurations": {
            "metadata": {"name": "volcano-standin"},
            "webhooks": [
                {
                    "name": f"{verb}job.volcano.sh",
                    "clientConfig": {
                        "url": f"https://127.0.0.1:{settings.port}/{member}/{verb}",
                        "caBundle": base64.b64encode(settings.tls.ca.read_bytes()).decode(),
                    },
                    "rules": [jobs | {"operations": operations}],
                    "namespaceSelector": {"matchExpressions": [exempt]},
                    "admissionReviewVersions": ["v1"],
                    "sideEffects": "None",
                    "timeoutSeconds": 25,
                }
            ],
        }
        for kind, verb, operations in (
            ("mutating", "mutate", ["CREATE"]),
            ("validating", "validate", ["CREATE", "UPDATE"]),
        )
    }


async def serve(settings: Settings, members: Mapping[str, Member]) -> None:
    async def ready(_: web.Request) -> web.Response:
        return web.Response(status=200 if all(m.ready for m in members.values()) else 503)

    async def review(request: web.Request) -> web.Response:
        body = orjson.loads(await request.read())
        asked = body.pop("request")
        try:
            if request.match_info["verb"] == "mutate":
                answer = _mutate(asked)
            else:
                answer = await _validate(asked, members[request.match_info["member"]])
        except (AttributeError, LookupError, TypeError) as error:
            # Our own CRD has no schema that would have refused it first.
            answer = _verdict([f"this is not a well-formed job ({error!r})"])
        return web.json_response(body | {"response": answer | {"uid": asked["uid"]}})

    app = web.Application(client_max_size=_MAX_REVIEW_BYTES)
    app.add_routes([web.get("/readyz", ready), web.post("/{member}/{verb}", review)])
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(settings.tls.cert, settings.tls.key)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", settings.port, ssl_context=tls).start()


def _mutate(asked: Json) -> Json:
    spec = admission.with_defaults(asked["object"].get("spec") or {})
    patch = orjson.dumps([{"op": "add", "path": "/spec", "value": spec}])
    return {"allowed": True, "patchType": "JSONPatch", "patch": base64.b64encode(patch).decode()}


async def _validate(asked: Json, member: Member) -> Json:
    job = asked["object"]
    if asked["operation"] == "UPDATE":
        return _verdict(admission.check_update(asked["oldObject"], job))
    return _verdict(admission.check_new(job, await member.read_queue(job["spec"]["queue"])))


def _verdict(faults: list[str]) -> Json:
    if faults:
        return {"allowed": False, "status": {"message": "; ".join(faults)}}
    return {"allowed": True}
