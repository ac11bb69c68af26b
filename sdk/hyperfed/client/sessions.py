"""Gives the client its methods that reach into a job's pod: exec, port-forward and copies."""

import io
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import IO, TYPE_CHECKING, TypedDict, TypeVar, Unpack

from hyperfed.client.retries import Caller
from hyperfed.resources import Resource
from hyperfed.sessions import ExecResult, JobPod, Terminal, check_port
from hyperfed.v1.session_pb2 import FindPodRequest

# These modules import this package, so the methods import them when they run.
if TYPE_CHECKING:
    from hyperfed.sessions.call import SessionClient
    from hyperfed.sessions.forwarding import ErrorHandler, PortForward

T = TypeVar("T")
Target = Resource | JobPod | str


class PodOptions(TypedDict, total=False):
    """They choose among a job's pods. By default it is the first pod's default container."""

    namespace: str | None
    task: str
    pod: str
    container: str


class SessionCalls(Caller):
    """A target may also be `pod/NAME`, or a JobPod. Files and callbacks are used in threads."""

    def _choice(self, target: Target, name: str, options: PodOptions) -> FindPodRequest:
        if unknown := options.keys() - PodOptions.__annotations__.keys():
            raise TypeError(f"there is no option {min(unknown)!r}")
        if isinstance(target, JobPod):
            if options:
                raise TypeError(f"a JobPod needs no option {min(options)!r}")
            job = {"kind": target.kind, "namespace": target.namespace, "name": target.name}
            return FindPodRequest(**job, pod=target.pod, container=target.container)
        return FindPodRequest(
            **self._target(target, name, options.get("namespace")),
            task=options.get("task", ""),
            pod=options.get("pod", ""),
            container=options.get("container", ""),
        )

    def _session_client(self) -> "SessionClient":
        from hyperfed.sessions.call import SessionClient

        return SessionClient(self.config, timeout=self._timeout)

    async def _in_pod(
        self, choice: FindPodRequest, work: Callable[["SessionClient", JobPod], T]
    ) -> T:
        client = self._session_client()
        try:
            return await self._connection.offload_long(lambda: work(client, client.find(choice)))
        finally:
            client.abort()

    async def find_pod(
        self, target: Target, name: str = "", **options: Unpack[PodOptions]
    ) -> JobPod:
        """Return the container that the methods below would use. An error says why none runs."""
        return await self._in_pod(self._choice(target, name, options), lambda _, pod: pod)

    async def exec(
        self,
        target: Target,
        name: str = "",
        *,
        command: Sequence[str],
        stdin: bytes | IO[bytes] | None = None,
        stdout: IO[bytes] | None = None,
        stderr: IO[bytes] | None = None,
        terminal: Terminal | None = None,
        **options: Unpack[PodOptions],
    ) -> ExecResult:
        """Run a command, without a shell. Output goes to the given files, or else to the result.

        If the session breaks, it raises. No timeout applies to the command.
        """
        from hyperfed.sessions.commands import exit_code, running, send_file, write_all

        source = io.BytesIO(stdin) if isinstance(stdin, bytes) else stdin
        feed = None if source is None else partial(send_file, source)
        out, err = io.BytesIO(), io.BytesIO()

        def run(client: "SessionClient", pod: JobPod) -> ExecResult:
            with running(client, pod, command, feed, terminal) as session:
                for output in session.outputs():
                    if output.stdout:
                        write_all(stdout or out, output.stdout)
                    else:
                        write_all(stderr or err, output.stderr)
                return ExecResult(exit_code(session), out.getvalue(), err.getvalue())

        return await self._in_pod(self._choice(target, name, options), run)

    async def port_forward(
        self,
        target: Target,
        name: str = "",
        *,
        port: int,
        local_port: int = 0,
        address: str = "127.0.0.1",
        on_error: "ErrorHandler | None" = None,
        **options: Unpack[PodOptions],
    ) -> "PortForward":
        """Forward a local port, by default a free one, to the pod's until the result is closed.

        `on_error` gets the error of each connection that fails. By default that is logged.
        """
        from hyperfed.sessions.forwarding import PortForward

        check_port(port)
        check_port(local_port, lowest=0)
        choice, local = self._choice(target, name, options), (address, local_port)
        client = self._session_client()
        try:
            pod = await self._connection.offload_long(partial(client.find, choice))
            return PortForward(client, choice, pod, port, local, on_error)
        except BaseException:
            client.abort()
            raise

    async def copy_to_pod(
        self,
        target: Target,
        name: str = "",
        *,
        source: str | os.PathLike[str],
        destination: str,
        **options: Unpack[PodOptions],
    ) -> list[str]:
        """Copy a local file or folder into the pod. Return the devices and pipes left out."""
        from hyperfed.sessions.copying import copy_to_pod

        work = partial(copy_to_pod, source=os.fspath(source), destination=destination)
        return await self._in_pod(self._choice(target, name, options), work)

    async def copy_from_pod(
        self,
        target: Target,
        name: str = "",
        *,
        source: str,
        destination: str | os.PathLike[str],
        **options: Unpack[PodOptions],
    ) -> list[str]:
        """Copy a file or folder out of the pod. Return the links, devices and pipes left out."""
        from hyperfed.sessions.copying import copy_from_pod

        work = partial(copy_from_pod, source=source, destination=os.fspath(destination))
        return await self._in_pod(self._choice(target, name, options), work)
