"""Runs one container's command, and the commands that `exec` adds to it."""

import asyncio
import os
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from hyperfed.jsontypes import Json
from hyperfed.kube import KubeClient, KubeError
from hyperfed_sandbox.standin.node import environment
from hyperfed_sandbox.standin.node.kubelet import SIGKILL, SIGTERM
from hyperfed_sandbox.standin.node.output import Output
from hyperfed_sandbox.standin.node.pod_folder import PodFolder
from hyperfed_sandbox.standin.node.pod_names import PodNames
from hyperfed_sandbox.standin.node.processes import Process
from hyperfed_sandbox.standin.objects import key_of, path_of

START_ERROR = 128

_INHERITED = ("PATH", "HOME", "LANG", "USER")
_NAME_PATIENCE_SECONDS = 120
_SILENT_SECONDS = 2
"""A wait for a pod's name is usual, so only a longer one is mentioned in the log."""


class Container:
    """One run of a container. It starts at once, and the result of `task` is its exit code."""

    def __init__(
        self, client: KubeClient, names: PodNames, pod: Json, spec: Json, output: Output
    ) -> None:
        self._client, self._names, self._pod, self._spec = client, names, pod, spec
        self._output = output
        self._env: dict[str, str] = {}
        self._folder = Path()
        self._ending = 0
        """The exit code that it gets if it hasn't started yet."""
        self._main: Process | None = None
        self._execs: list[Process] = []
        self.tried = asyncio.Event()
        """It is set once the command has started, or never will."""
        self.task = asyncio.create_task(self._run())
        self.task.add_done_callback(lambda _: self.tried.set())

    @property
    def running(self) -> bool:
        return bool(self._main and not self._main.ended and self._ending != SIGKILL)

    def processes(self) -> list[Process]:
        return [p for p in (self._main, *self._execs) if p and not p.ended]

    def exec(self, words: Sequence[str], *, tty: bool) -> Process:
        """Start a further command, which ends with the container at the latest."""
        if not self.running:
            raise ProcessLookupError("the container has stopped")
        env = ({"TERM": "xterm"} if tty else {}) | self._env
        program = str(self._folder / words[0]) if "/" in words[0] else words[0]
        if not shutil.which(program, path=env.get("PATH", os.defpath)):
            raise FileNotFoundError(f'exec: "{words[0]}": executable file not found in $PATH')
        process = Process(words, env, self._folder, "terminal" if tty else "pipes")
        self._execs = [*(other for other in self._execs if not other.ended), process]
        return process

    def terminate(self) -> None:
        if not self._ending:
            self._ending = SIGTERM
            if self._main:
                self._main.terminate()

    def kill(self) -> None:
        self._ending = SIGKILL
        for process in self.processes():
            process.kill()

    async def _run(self) -> int:
        if not (prepared := await self._prepare()):
            return self._ending
        words, own = prepared
        folder = PodFolder(self._pod)
        hostname = self._pod["spec"].get("hostname") or key_of(self._pod)[1]
        self._env = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        self._env |= {"HOSTNAME": hostname, "TMPDIR": str(folder.tmp)} | own
        try:
            self._folder = folder.working_folder(self._spec, own)
            self._main = Process(words, self._env, self._folder, "log")
        except (OSError, ValueError) as error:
            self._output.write(f"sandbox: can't start {self._spec['name']}: {error}\n".encode())
            return START_ERROR
        self.tried.set()
        with self._main as main:
            while data := await main.stdout.read():
                self._output.write(data)
            code = await main.wait()
        self.kill()
        await asyncio.gather(*(process.wait() for process in self._execs))
        return code

    async def _prepare(self) -> tuple[list[str], dict[str, str]] | None:
        """Its command line and variables, once what they name exists. None if it is stopped."""
        began, said = time.monotonic(), ""
        while True:
            objects, waited = await self._objects(), time.monotonic() - began
            if self._ending:
                return None
            try:
                own = environment.variables(self._pod, self._spec, objects)
            except environment.MissingError as error:
                missing = str(error)
            else:
                unknown: set[str] = set()
                own = {name: self._resolved(value, unknown) for name, value in own.items()}
                line = environment.command_line(self._spec, own)
                words = [self._resolved(word, unknown) for word in line]
                if not unknown or waited > _NAME_PATIENCE_SECONDS:
                    return words, own
                missing = min(unknown)
            if missing != said and waited > _SILENT_SECONDS:
                self._output.write(f"sandbox: waiting for {missing}\n".encode())
                said = missing
            await asyncio.sleep(0.05 if waited < _SILENT_SECONDS else 0.5)

    def _resolved(self, text: str, unknown: set[str]) -> str:
        text, names = self._names.resolve(text, key_of(self._pod)[0])
        unknown |= names
        return text

    async def _objects(self) -> dict[environment.Source, Json]:
        found, namespace = {}, key_of(self._pod)[0]
        for kind, name in set(environment.sources(self._spec)):
            with suppress(KubeError):
                found[kind, name] = await self._client.get(path_of(kind, namespace, name))
        return found
