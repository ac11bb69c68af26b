"""Serves Volcano's admission to the members' API servers, and the stand-in's own readiness."""

import asyncio
import base64
import ssl
from collections.abc import Mapping

import orjson
from aiohttp import web

from hyperfed.jsontypes import Json
from hyperfed_sandbox.standin.kueue.manager import Kueue
from hyperfed_sandbox.standin.member import Member
from hyperfed_sandbox.standin.objects import KINDS
from hyperfed_sandbox.standin.scheduling import handover
from hyperfed_sandbox.standin.servers import kueue_webhook
from hyperfed_sandbox.standin.settings import MemberSettings, Settings
from hyperfed_sandbox.standin.trainer.admission import check_trainjob
from hyperfed_sandbox.standin.volcano import admission, pod_admission, queue_admission

ADMISSION = "sandbox.hyperfed.io/admission"
"""Label. Objects in a namespace where it is "off" bypass admission."""

_MAX_REVIEW_BYTES = 16 * 1024**2
_HOOKS = {
    "mutating": ("mutate", {"Job": ["CREATE"], "Queue": ["CREATE"], "PodGroup": ["CREATE"]}),
    "validating": (
        "validate",
        {
            "Job": ["CREATE", "UPDATE"],
            "Queue": ["CREATE", "UPDATE", "DELETE"],
            "PodGroup": ["CREATE"],
            "Pod": ["CREATE"],
            "TrainJob": ["CREATE", "UPDATE"],
        },
    ),
}
# The API server keeps back the pods that would pass anyway, since they are many.
_HAS_BUDGET = " || ".join(
    f"'{key}' in object.metadata.annotations" for key in pod_admission.BUDGETS
)
_ONLY_IF = {"Pod": f"has(object.metadata.annotations) && ({_HAS_BUDGET})"}


def configurations(settings: Settings, member: MemberSettings) -> dict[str, Json]:
    """The objects that send a member's writes here, by the path that takes them."""
    hooks = {
        stage: [_hook(settings, member.name, verb, *entry) for entry in kinds.items()]
        for stage, (verb, kinds) in _HOOKS.items()
    }
    if member.real_scheduler:
        conditions = [{"name": "claims", "expression": handover.APPLIES}]
        hook = _hook(settings, member.name, "mutate", "Pod", ["CREATE"])
        hooks["mutating"].append(hook | {"matchConditions": conditions, "namespaceSelector": {}})
    return {
        f"/apis/admissionregistration.k8s.io/v1/{stage}webhookconfigurations": {
            "metadata": {"name": "volcano-standin"},
            "webhooks": own,
        }
        for stage, own in hooks.items()
    }


def _hook(settings: Settings, member: str, verb: str, kind: str, operations: list[str]) -> Json:
    api_version, plural = KINDS[kind]
    group, _, version = api_version.rpartition("/")
    rule = {"apiGroups": [group], "apiVersions": [version], "resources": [plural]}
    exempt = {"key": ADMISSION, "operator": "NotIn", "values": ["off"]}
    conditions = [{"name": "checked", "expression": _ONLY_IF[kind]}] if kind in _ONLY_IF else []
    return {
        "name": f"{verb}{kind.lower()}.{group if kind == 'TrainJob' else 'volcano.sh'}",
        "clientConfig": {
            "url": f"https://127.0.0.1:{settings.port}/{member}/{verb}",
            "caBundle": base64.b64encode(settings.tls.ca.read_bytes()).decode(),
        },
        "rules": [rule | {"operations": operations}],
        "namespaceSelector": {"matchExpressions": [exempt]},
        "matchConditions": conditions,
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "timeoutSeconds": 25,
    }


async def serve(
    settings: Settings, members: Mapping[str, Member], kueues: Mapping[str, Kueue]
) -> None:
    async def ready(_: web.Request) -> web.Response:
        done = all(m.ready for m in members.values()) and all(k.ready for k in kueues.values())
        return web.Response(status=200 if done else 503)

    async def review(request: web.Request) -> web.Response:
        body = orjson.loads(await request.read())
        asked, member = body.pop("request"), members[request.match_info["member"]]
        try:
            if request.match_info["verb"] != "mutate":
                answer = _verdict(await _faults(asked, member))
            elif asked["kind"]["kind"] == "Pod":
                answer = _patching(handover.handed_over(asked["object"]))
            else:
                spec = _defaulted(asked, member)
                answer = _patching([{"op": "add", "path": "/spec", "value": spec}])
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            # Our own CRDs check too little to have refused it first.
            kind = asked["kind"]["kind"].lower()
            answer = _verdict([f"this is not a well-formed {kind} ({error!r})"])
        return web.json_response(body | {"response": answer | {"uid": asked["uid"]}})

    app = web.Application(client_max_size=_MAX_REVIEW_BYTES)
    app.add_routes([web.get("/readyz", ready), web.post("/{member}/{verb}", review)])
    app.add_routes([kueue_webhook.route(kueues)])
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(settings.tls.cert, settings.tls.key)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", settings.port, ssl_context=tls).start()


def _defaulted(asked: Json, member: Member) -> Json:
    obj = asked["object"]
    match asked["kind"]["kind"]:
        case "Queue":
            return queue_admission.with_defaults(obj.get("spec") or {})
        case "PodGroup":
            return pod_admission.group_defaults(obj, member.namespace(asked["namespace"]))
    return admission.with_defaults(obj.get("spec") or {})


async def _faults(asked: Json, member: Member) -> list[str]:
    old, new = asked["oldObject"], asked["object"]
    match asked["kind"]["kind"], asked["operation"]:
        case "Pod", _:
            return pod_admission.check_pod(new)
        case "PodGroup", _:
            return pod_admission.check_group(new, await member.read_queues())
        case "Queue", "DELETE":
            return queue_admission.check_deletion(asked["name"], await member.read_queues())
        case "Queue", _:
            return queue_admission.check(old, new, await member.read_queues())
        case "TrainJob", _:
            return check_trainjob(old, new, member.trainer.runtime_of(new))
        case "Job", "UPDATE":
            return admission.check_update(old, new)
    templates = (task.get("template") or {} for task in new["spec"].get("tasks") or ())
    queues, found = await asyncio.gather(
        member.read_queues(), asyncio.gather(*map(member.check_template, templates))
    )
    invalid = [f"spec.task[{position}]: {fault}" for position, fault in enumerate(found) if fault]
    return admission.check_new(new, queues) + invalid


def _patching(operations: list[Json]) -> Json:
    patch = orjson.dumps(operations)
    return {"allowed": True, "patchType": "JSONPatch", "patch": base64.b64encode(patch).decode()}


def _verdict(faults: list[str]) -> Json:
    if faults:
        return {"allowed": False, "status": {"message": "; ".join(faults)}}
    return {"allowed": True}
