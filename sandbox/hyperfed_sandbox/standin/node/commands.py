"""Runs pods' commands as local processes. The kubelet says when, and reports their end."""

import asyncio
import logging
import os
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from hyperfed.jsontypes import Json
from hyperfed.kube import KubeClient, KubeError
from hyperfed_sandbox.standin.node import environment
from hyperfed_sandbox.standin.node.kubelet import SIGKILL, SIGTERM, Command, current_run
from hyperfed_sandbox.standin.node.output import Output, Outputs
from hyperfed_sandbox.standin.node.pod_names import PodNames
from hyperfed_sandbox.standin.objects import Key, deleting, key_of, path_of

log = logging.getLogger(__name__)

_SUPERVISOR = (sys.executable, "-I", str(Path(__file__).with_name("supervisor.py")))
_INHERITED = ("PATH", "HOME", "LANG", "USER")
_NAME_PATIENCE_SECONDS = 120
_START_ERROR = 128


def has_command(pod: Json) -> bool:
    return any(container.get("command") for container in pod["spec"]["containers"])


def _working_folder(container: Json) -> str:
    """The container's workingDir if it exists on this machine, which it seldom does."""
    folder: str = container.get("workingDir", "")
    return folder if Path(folder).is_dir() else ""


class Commands:
    """The running commands of one member. `wake` is called for a pod whose run has ended."""

    def __init__(
        self, client: KubeClient, outputs: Outputs, names: PodNames, wake: Callable[[Key], None]
    ) -> None:
        self.client, self.outputs, self.names, self.wake = client, outputs, names, wake
        self._runs: dict[Key, _Run] = {}
        self._born = time.time()

    def follow(self, key: Key, pod: Json | None) -> Command | None:
        """Start and stop processes to match the pod's status. None if the pod is simulated."""
        current = current_run(pod) if pod else None
        wanted = (pod["metadata"]["uid"], current[0]) if pod and current else None
        if (run := self._runs.get(key)) and run.id != wanted:
            self._runs.pop(key).kill()
        if not (pod and has_command(pod)):
            return None
        if not (current and wanted):
            return Command()
        if key not in self._runs:
            if current[1] < self._born:
                # Its processes died with the stand-in that started them.
                return Command(SIGKILL)
            self._runs[key] = _Run(self, pod, wanted)
        run = self._runs[key]
        if deleting(pod):
            run.stop(pod["metadata"].get("deletionGracePeriodSeconds", 0))
        return Command(run.exit_code)


class _Run:
    """Init containers in order, and then the others until all have succeeded or one has failed."""

    def __init__(self, host: Commands, pod: Json, id_: tuple[str, int]) -> None:
        self.id, self._host, self._pod = id_, host, pod
        self.exit_code: int | None = None
        self._stdins: list[asyncio.StreamWriter] = []
        self._ending = 0
        """The exit code of a container that now needn't start."""
        self._task = asyncio.create_task(self._run())

    def stop(self, grace: float) -> None:
        if not self._ending:
            self._ending = SIGTERM
            for stdin in self._stdins:
                stdin.write(b"\n")
            asyncio.get_running_loop().call_later(grace, self.kill)

    def kill(self) -> None:
        self._ending = SIGKILL
        while self._stdins:
            self._stdins.pop().close()

    async def _run(self) -> None:
        try:
            with tempfile.TemporaryDirectory(prefix="pod-", ignore_cleanup_errors=True) as home:
                async with asyncio.TaskGroup() as tasks:
                    code = await self._containers(tasks, home)
                    self.kill()
        except Exception:
            log.exception("can't run %s", "/".join(key_of(self._pod)))
            self.kill()
            code = _START_ERROR
        self.exit_code = code
        self._host.wake(key_of(self._pod))

    async def _containers(self, tasks: asyncio.TaskGroup, home: str) -> int:
        spec = self._pod["spec"]

        def start(container: Json, restarts: int) -> asyncio.Task[int]:
            output = self._host.outputs.of(self._pod, container["name"], restarts)
            return tasks.create_task(self._container(container, output, home))

        for container in (c for c in spec.get("initContainers", ()) if c.get("command")):
            started = start(container, 0)
            if container.get("restartPolicy") != "Always" and (code := await started):
                return code
        running = [start(c, self.id[1]) for c in spec["containers"] if c.get("command")]
        for ended in asyncio.as_completed(running):
            if code := await ended:
                return code
        return 0

    async def _container(self, container: Json, output: Output, home: str) -> int:
        if not (prepared := await self._prepare(container, output)):
            return self._ending
        words, own = prepared
        env = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        env |= {"HOSTNAME": self._pod["spec"].get("hostname") or key_of(self._pod)[1]}
        try:
            process = await asyncio.create_subprocess_exec(
                *_SUPERVISOR,
                *words,
                env=env | {"TMPDIR": home} | own,
                cwd=_working_folder(container) or home,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.STDOUT,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            output.write(f"sandbox: can't start {container['name']}: {error}\n".encode())
            return _START_ERROR
        assert process.stdin
        assert process.stdout
        self._stdins.append(process.stdin)
        if self._ending:
            process.stdin.close()
        while data := await process.stdout.read(1 << 16):
            output.write(data)
        code = await process.wait()
        if process.stdin in self._stdins:
            self._stdins.remove(process.stdin)
        return code if code >= 0 else 128 - code

    async def _prepare(
        self, container: Json, output: Output
    ) -> tuple[list[str], dict[str, str]] | None:
        """Its command line and variables, once what they name exists. None if it is stopped."""
        deadline, said = time.monotonic() + _NAME_PATIENCE_SECONDS, ""
        while not self._ending:
            try:
                own = environment.variables(self._pod, container, await self._objects(container))
            except environment.MissingError as error:
                missing = str(error)
            else:
                unknown: set[str] = set()
                own = {name: self._resolved(value, unknown) for name, value in own.items()}
                words = [
                    self._resolved(w, unknown) for w in environment.command_line(container, own)
                ]
                if not unknown or time.monotonic() > deadline:
                    return words, own
                missing = min(unknown)
            if missing != said:
                output.write(f"sandbox: waiting for {missing}\n".encode())
            said = missing
            await asyncio.sleep(0.5)
        return None

    def _resolved(self, text: str, unknown: set[str]) -> str:
        text, names = self._host.names.resolve(text, key_of(self._pod)[0])
        unknown |= names
        return text

    async def _objects(self, container: Json) -> dict[environment.Source, Json]:
        found, namespace = {}, key_of(self._pod)[0]
        for kind, name in set(environment.sources(container)):
            with suppress(KubeError):
                found[kind, name] = await self._host.client.get(path_of(kind, namespace, name))
        return found
