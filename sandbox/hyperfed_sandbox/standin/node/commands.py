"""Runs pods' commands as local processes. The kubelet says when, and reports their end."""

import asyncio
import logging
import time
from collections.abc import Callable

from hyperfed.jsontypes import Json
from hyperfed.kube import KubeClient
from hyperfed_sandbox.standin.node.containers import START_ERROR, Container
from hyperfed_sandbox.standin.node.kubelet import SIGKILL, Command, Run, current_run, is_sidecar
from hyperfed_sandbox.standin.node.output import Outputs
from hyperfed_sandbox.standin.node.pod_folder import PodFolder
from hyperfed_sandbox.standin.node.pod_names import PodNames
from hyperfed_sandbox.standin.objects import Key, deleting, ended, key_of

log = logging.getLogger(__name__)


def has_command(pod: Json) -> bool:
    return any(container.get("command") for container in pod["spec"]["containers"])


class Commands:
    """The running commands of one member. `wake` is called for a pod whose run has ended."""

    def __init__(
        self, client: KubeClient, outputs: Outputs, names: PodNames, wake: Callable[[Key], None]
    ) -> None:
        self.client, self.outputs, self.names, self.wake = client, outputs, names, wake
        self.born = time.time()
        self._pods: dict[Key, _Pod] = {}
        self._removals: set[asyncio.Task[None]] = set()

    def follow(self, key: Key, pod: Json | None) -> Command | None:
        """Start and stop processes to match the pod's status. None if the pod is simulated."""
        uid = pod["metadata"]["uid"] if pod and not ended(pod) else None
        if key in self._pods and self._pods[key].uid != uid:
            removal = asyncio.create_task(self._pods.pop(key).remove())
            self._removals.add(removal)
            removal.add_done_callback(self._removals.discard)
        if not (pod and has_command(pod)):
            return None
        if not uid:
            return Command()
        if key not in self._pods:
            self._pods[key] = _Pod(self, pod)
        return self._pods[key].follow(pod)

    def containers(self, key: Key) -> dict[str, Container]:
        """The latest run of each of the pod's containers that has had one."""
        return self._pods[key].containers if key in self._pods else {}


class _Pod:
    """A pod's containers and folder, from its start until it ends or is deleted."""

    def __init__(self, host: Commands, pod: Json) -> None:
        self.uid: str = pod["metadata"]["uid"]
        self.containers: dict[str, Container] = {}
        self._host, self._key, self._folder = host, key_of(pod), PodFolder(pod)
        self._run: Run | None = None
        self._exit: asyncio.Task[int] | None = None
        self._grace: asyncio.TimerHandle | None = None

    def follow(self, pod: Json) -> Command:
        if not (run := current_run(pod)):
            return Command()
        if run.since < self._host.born:
            # Its processes died with the stand-in that started them.
            return Command(SIGKILL)
        if run != self._run or not self._exit:
            self._run = run
            self._exit = asyncio.create_task(self._wait(self._start(pod, run)))
            self._exit.add_done_callback(lambda _: self._host.wake(self._key))
        if deleting(pod) and not self._grace:
            for container in self.containers.values():
                container.terminate()
            grace = pod["metadata"].get("deletionGracePeriodSeconds", 0)
            self._grace = asyncio.get_running_loop().call_later(grace, self._kill)
        return Command(self._exit.result() if self._exit.done() else None)

    async def remove(self) -> None:
        if self._grace:
            self._grace.cancel()
        self._kill()
        await asyncio.gather(*(c.task for c in self.containers.values()), return_exceptions=True)
        await asyncio.to_thread(self._folder.remove)

    def _kill(self) -> None:
        for container in self.containers.values():
            container.kill()

    def _start(self, pod: Json, run: Run) -> list[Container]:
        """Start the run's containers, and the sidecars before them that don't run."""
        host, inits = self._host, pod["spec"].get("initContainers", [])

        def start(spec: Json, restarts: int) -> Container:
            output = host.outputs.of(pod, spec["name"], restarts)
            self.containers[spec["name"]] = Container(host.client, host.names, pod, spec, output)
            return self.containers[spec["name"]]

        for spec in filter(is_sidecar, inits[: run.init]):
            earlier = self.containers.get(spec["name"])
            if spec.get("command") and (not earlier or earlier.task.done()):
                start(spec, 0)
        specs = pod["spec"]["containers"] if run.init is None else [inits[run.init]]
        return [start(spec, run.restarts) for spec in specs if spec.get("command")]

    async def _wait(self, containers: list[Container]) -> int:
        """Wait until all have succeeded or one has failed, which ends the others."""
        code, tasks = 0, [container.task for container in containers]
        try:
            for finished in asyncio.as_completed(tasks):
                if code := await finished:
                    break
        except Exception:
            log.exception("can't run %s", "/".join(self._key))
            code = START_ERROR
        for container in containers:
            container.kill()
        await asyncio.gather(*tasks, return_exceptions=True)
        return code
