"""Serves the kubelets' port, to which an API server forwards logs, exec and port-forward."""

import ssl
from collections.abc import Mapping

from aiohttp import web

from hyperfed.jsontypes import Json
from hyperfed_sandbox.standin.member import Member
from hyperfed_sandbox.standin.node.commands import has_command
from hyperfed_sandbox.standin.node.containers import Container
from hyperfed_sandbox.standin.objects import ended, key_of
from hyperfed_sandbox.standin.servers import exec, logs, port_forward
from hyperfed_sandbox.standin.settings import Settings

_LONGEST_URL = 1 << 20
"""A command's arguments are in the URL, and Go's servers take this much."""


async def serve(settings: Settings, members: Mapping[str, Member]) -> None:
    """One port serves every node. The caller's certificate says which member asks."""

    async def find(request: web.Request) -> tuple[Member, Json]:
        subject = dict(field for [field] in request.get_extra_info("peercert")["subject"])
        if not (member := members.get(subject.get("organizationName", ""))):
            raise web.HTTPForbidden(text="only a member's API server may ask a kubelet")
        namespace, name = request.match_info["namespace"], request.match_info["pod"]
        if not (pod := await member.reported_pod(namespace, name)):
            raise web.HTTPNotFound(text=f'pod "{name}" does not exist')
        return member, pod

    async def get_logs(request: web.Request) -> web.StreamResponse:
        member, pod = await find(request)
        return await logs.serve(member.outputs, pod, request)

    async def execute(request: web.Request) -> web.StreamResponse:
        member, pod = await find(request)
        containers, name = _containers(member, pod, "exec"), request.match_info["container"]
        specs = (*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"])
        if any(spec["name"] == name and not spec.get("command") for spec in specs):
            raise _simulated("exec", f'the container "{name}" has no command')
        return await exec.serve(containers, request)

    async def forward(request: web.Request) -> web.StreamResponse:
        member, pod = await find(request)
        containers = _containers(member, pod, "port-forward")
        if ended(pod):
            raise web.HTTPNotFound(text=f'pod "{key_of(pod)[1]}" is not running')
        return await port_forward.serve(containers, request)

    app = web.Application()
    app.router.add_get("/containerLogs/{namespace}/{pod}/{container}", get_logs)
    for method in ("GET", "POST"):
        app.router.add_route(method, "/exec/{namespace}/{pod}/{container}", execute)
        app.router.add_route(method, "/portForward/{namespace}/{pod}", forward)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(settings.tls.cert, settings.tls.key)
    tls.load_verify_locations(settings.tls.ca)
    tls.verify_mode = ssl.CERT_REQUIRED
    runner = web.AppRunner(
        app, access_log=None, handler_cancellation=True, max_line_size=_LONGEST_URL
    )
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", settings.kubelet_port, ssl_context=tls).start()


def _containers(member: Member, pod: Json, verb: str) -> Mapping[str, Container]:
    if not member.commands:
        raise _simulated(verb, "this sandbox was started without that flag")
    if not has_command(pod):
        raise _simulated(verb, f'the pod "{key_of(pod)[1]}" has no command')
    return member.commands.containers(key_of(pod))


def _simulated(verb: str, cause: str) -> web.HTTPException:
    needs = "a container whose command really runs, under `hyperfed sandbox up --run-commands`"
    return web.HTTPBadRequest(text=f"{verb} needs {needs}, but {cause}")
