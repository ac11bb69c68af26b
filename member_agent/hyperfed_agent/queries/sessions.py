"""Runs users' commands in the pods of attempts, and connects to those pods' ports.

Whatever the hub asks, a session needs the owner's consent, and a pod of an attempt that this agent
has created.
"""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import aclosing

from hyperfed.errors import HyperfedError, UnavailableError
from hyperfed.kube import KubeClient, KubeError, PodExec, pod_exec, pod_port_forward
from hyperfed.sessions import check_action
from hyperfed.v1.inquiry_pb2 import Answer, PodChoiceAnswer, PodChoiceQuestion, SessionQuestion
from hyperfed.v1.session_pb2 import SessionEnd, SessionInput, SessionOutput
from hyperfed_agent.core.core import AttemptView, Core
from hyperfed_agent.core.model import Attempt
from hyperfed_agent.core.pods.choice import choose_pod
from hyperfed_agent.core.resources import POD
from hyperfed_agent.paths import path_of

log = logging.getLogger(__name__)

_QUIET_SECONDS, _REPLY_SECONDS = 1, 10
"""How long a port may be silent once the client has sent all: usually, and if a reply is due."""


class SessionAnswers:
    def __init__(self, core: Core, client: KubeClient) -> None:
        self._core, self._client = core, client

    async def choose(self, question: PodChoiceQuestion) -> AsyncGenerator[Answer]:
        seen = self._view(Attempt.of(question.id))
        if refusal := self._core.allowance.exec_refusal(seen.namespace):
            yield Answer(pod_choice=PodChoiceAnswer(refusal=refusal))
        else:
            yield Answer(pod_choice=choose_pod(seen.pods, question))

    async def answer(
        self, question: SessionQuestion, inputs: AsyncGenerator[SessionInput]
    ) -> AsyncGenerator[Answer]:
        outputs: asyncio.Queue[SessionOutput] = asyncio.Queue(1)
        work = asyncio.create_task(self._serve(question, inputs, outputs.put), name="session")
        try:
            while not (output := await outputs.get()).HasField("end"):
                yield Answer(session=output)
            yield Answer(session=output)
        finally:
            work.cancel()
            await asyncio.gather(work, return_exceptions=True)

    async def _serve(
        self,
        question: SessionQuestion,
        inputs: AsyncGenerator[SessionInput],
        send: Callable[[SessionOutput], Awaitable[None]],
    ) -> None:
        try:
            async with aclosing(inputs):
                check_action(question.action)
                namespace = await self._admit(question)
                session = _Session(self._client, namespace, question, inputs, send)
                end = await (session.forward() if question.action.port else session.execute())
        except HyperfedError as error:
            end = SessionEnd(trouble=str(error))
        except Exception:
            log.exception("a session in pod %s failed", question.pod)
            end = SessionEnd(trouble="the agent failed; its log has the cause")
        await send(SessionOutput(end=end))

    def _view(self, attempt: Attempt) -> AttemptView:
        if not self._core.synced:
            raise UnavailableError("it has yet to read its cluster")
        return self._core.view_of(attempt)

    async def _admit(self, question: SessionQuestion) -> str:
        """Returns the pod's namespace, if the session may go there."""
        seen = self._view(Attempt.of(question.id))
        if refusal := self._core.allowance.exec_refusal(seen.namespace):
            raise HyperfedError(f"cluster {self._core.cluster}: {refusal}")
        if pod := next((pod for pod in seen.pods if pod.name == question.pod), None):
            # The watch may lag, and another tenant's pod may have taken the name.
            named = {"fieldSelector": f"metadata.name={pod.name}"}
            now = await self._client.get(path_of(POD.at(seen.namespace)), named)
            if any(obj["metadata"]["uid"] == pod.instance for obj in now.get("items") or ()):
                return seen.namespace
        raise HyperfedError(f"the job has no pod {question.pod} in {self._core.cluster}")


class _Session:
    def __init__(
        self,
        client: KubeClient,
        namespace: str,
        question: SessionQuestion,
        inputs: AsyncIterator[SessionInput],
        send: Callable[[SessionOutput], Awaitable[None]],
    ) -> None:
        self._client, self._namespace, self._inputs, self._send = client, namespace, inputs, send
        self._pod, self._container, self._action = question.pod, question.container, question.action
        self._tty = question.action.HasField("terminal")

    async def execute(self) -> SessionEnd:
        action = self._action
        # Only a pipe has to be closed. Version 4 can't, but never takes a break for a success.
        piped = action.stdin and not self._tty
        async with pod_exec(
            self._client,
            self._namespace,
            self._pod,
            action.command,
            container=self._container,
            stdin=action.stdin,
            tty=self._tty,
            only_v4=not piped,
            paced=piped,
        ) as process:
            await self._send(SessionOutput(started=True))
            await _until_first_ends(self._pass_output(process), self._pass_input(process))
            doubtful = process.exit_code == 0 and process.can_close_stdin
        if process.exit_code is None or (doubtful and not await self._node_answers()):
            raise HyperfedError(f"the connection to pod {self._pod} broke before its command ended")
        return SessionEnd(exit_code=process.exit_code)

    async def _node_answers(self) -> bool:
        """With version 5, the API server reports a success also when it has lost the kubelet."""
        path = f"{path_of(POD.at(self._namespace, self._pod))}/log"
        try:
            await self._client.tail(path, {"container": self._container, "tailLines": "0"})
        except KubeError as error:
            return 0 < error.status < 500
        return True

    async def _pass_output(self, process: PodExec) -> None:
        async for stream, data in process.output():
            await self._send(
                SessionOutput(stdout=data) if stream == "stdout" else SessionOutput(stderr=data)
            )

    async def _pass_input(self, process: PodExec) -> None:
        if self._tty:
            await process.resize(self._action.terminal.columns, self._action.terminal.rows)
        async for given in self._inputs:
            if given.HasField("resize") and self._tty:
                await process.resize(given.resize.columns, given.resize.rows)
            elif given.data and self._action.stdin:
                await process.write(given.data)
            elif given.end and self._action.stdin and not self._tty:
                await process.close_stdin()

    async def forward(self) -> SessionEnd:
        port, heard_at, reply_due, sending = self._action.port, 0.0, True, False

        async def pass_output() -> None:
            nonlocal heard_at, reply_due, sending
            while data := await connection.read():
                reply_due, sending = False, True
                await self._send(SessionOutput(stdout=data))
                heard_at, sending = time.monotonic(), False

        async def pass_input() -> None:
            nonlocal heard_at, reply_due
            while not (given := await anext(self._inputs)).end:
                reply_due = True
                await connection.write(given.data)
            # Kubernetes can't close one direction alone, and the client may still be reading.
            heard_at = time.monotonic()
            while sending or time.monotonic() - heard_at < (
                _REPLY_SECONDS if reply_due else _QUIET_SECONDS
            ):
                await asyncio.sleep(_QUIET_SECONDS / 4)

        async with pod_port_forward(self._client, self._namespace, self._pod, port) as connection:
            await self._send(SessionOutput(started=True))
            await _until_first_ends(pass_output(), pass_input())
        return SessionEnd()


async def _until_first_ends(*works: Coroutine[object, object, None]) -> None:
    """Runs them until the first one ends, and raises its error."""
    tasks = [asyncio.create_task(work, name="session") for work in works]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
