"""Runs the real scripts of a pod against the agent, with only the listed tools on PATH."""

import asyncio
import gzip
import os
import shutil
import signal
import subprocess
from contextlib import asynccontextmanager

import pytest

from hyperfed.bundles import delivery
from hyperfed.kube import KubeError
from hyperfed_agent.core.workdirs.work import Failure, Gravity
from hyperfed_agent.workdirs.transfer import Sender
from tests.services.bundles.archives import archive, digest_of, entry
from tests.support import eventually

FILES = {"a": b"1" * 512, "b": b"2" * 300_000}
ARCHIVE = archive(*(entry(name, content) for name, content in FILES.items()))
TOOLS = ("sh", "tar", "head", "mkdir", "mv", "rm", "sleep")
BUSYBOX = shutil.which("busybox")


class Container:
    def __init__(self, folder, busybox):
        self.volume, self.tools, self.file = folder / "volume", folder / "bin", folder / "bundle"
        self.volume.mkdir()
        self.tools.mkdir()
        self.file.write_bytes(ARCHIVE)
        self._busybox = busybox
        self.install(*TOOLS)

    def install(self, *tools):
        for tool in tools:
            # The shell of busybox may find its tools without PATH, so none could be taken away.
            program = self._busybox if self._busybox and tool != "sh" else shutil.which(tool)
            (self.tools / tool).symlink_to(program)

    def use_own_shell(self):
        (self.tools / "sh").unlink()
        (self.tools / "sh").symlink_to(self._busybox or shutil.which("bash"))

    @asynccontextmanager
    async def run(self, script, *words):
        env = {"PATH": str(self.tools), delivery.DIGEST_VARIABLE: digest_of(ARCHIVE)}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = await asyncio.create_subprocess_exec(
            "sh", "-c", script, "sh", *words, cwd=self.volume, env=env, **pipes
        )
        try:
            yield process
        finally:
            if process.returncode is None:
                process.stdin.close()
                await process.wait()

    def receive(self, word="word", digest=None):
        return self.run(delivery.RECEIVE, digest or digest_of(ARCHIVE), word)

    async def deliver(self, word="word", digest=None):
        async with self.receive(word, digest) as process, asyncio.timeout(30) as stall:
            return await Sender(Exec(process), self.file, word, stall).run()

    def content(self):
        files = (path for path in self.volume.rglob("*") if path.is_file())
        return {str(path.relative_to(self.volume)): path.read_bytes() for path in files}


class Exec:
    """A local process in the place of a `PodExec`."""

    def __init__(self, process):
        self._process, self.exit_code = process, None

    async def write(self, data):
        self._process.stdin.write(data)
        try:
            await self._process.stdin.drain()
        except ConnectionError:
            return False
        return True

    async def output(self):
        while data := await self._process.stdout.read(100):
            yield "stdout", data
        yield "stderr", await self._process.stderr.read()
        self.exit_code = await self._process.wait()


WHOLE = {f"workdir/{name}": content for name, content in FILES.items()}


@pytest.fixture(params=["gnu", "busybox"])
def pod(request, tmp_path):
    if request.param == "busybox" and not BUSYBOX:
        pytest.skip("needs busybox on PATH")
    return Container(tmp_path, BUSYBOX if request.param == "busybox" else None)


@pytest.mark.parametrize("tools", [["gzip"], []])
async def test_the_container_ends_once_its_files_are_there(pod, tools):
    pod.install(*tools)
    if tools:
        pod.use_own_shell()
    async with pod.run(delivery.WAIT) as waiting:
        assert await pod.deliver() is None
        assert (await waiting.communicate(), waiting.returncode) == ((b"", b""), 0)
    assert await pod.deliver("again") is None
    assert pod.content() == WHOLE


async def test_the_container_ends_on_sigterm(pod):
    async with pod.run(delivery.WAIT.replace("\n", "\necho trapped\n", 1)) as waiting:
        await waiting.stdout.readline()
        os.kill(waiting.pid, signal.SIGTERM)
        assert await waiting.wait() == 143


@pytest.mark.parametrize("sent", [0, 1024, 2000, None], ids=["none", "one file", "part", "all"])
async def test_an_input_that_ends_without_the_word_leaves_nothing(pod, sent):
    plain = gzip.decompress(ARCHIVE)
    async with pod.receive() as process:
        await process.communicate(b"%d\n" % len(plain) + plain[:sent])
    assert process.returncode
    assert not list(pod.volume.iterdir())


async def test_a_transfer_that_another_overtakes_changes_nothing(pod):
    plain = gzip.decompress(ARCHIVE)
    async with pod.receive("slow") as slow:
        slow.stdin.write(b"%d\n" % len(plain) + plain[:200_000])
        await eventually(lambda: "part-slow/workdir/b" in pod.content())
        assert not (pod.volume / "workdir").exists()
        assert await pod.deliver() is None
        slow.stdin.write(plain[200_000:])
        await slow.stdout.readuntil(b"unpacked\n")
        await slow.communicate(b"slow\n")
    assert pod.content() == WHOLE


async def test_a_missing_tool_is_named(pod):
    (pod.tools / "tar").unlink()
    assert await pod.deliver() == Failure("its image has no tar", Gravity.FINAL)


async def test_a_pod_takes_only_its_own_bundle(pod):
    assert "for another bundle" in (await pod.deliver(digest=digest_of(b""))).message
    assert not pod.content()


@pytest.mark.parametrize("tools", [["gzip"], []])
async def test_a_damaged_file_is_doubted_and_not_delivered(pod, tools):
    pod.install(*tools)
    pod.file.write_bytes(ARCHIVE[:-8] + bytes(8))
    assert (await pod.deliver()).doubts_file
    assert not pod.content()


async def test_an_exec_that_the_kubelet_refuses_is_tried_again(tmp_path):
    class Refused:
        async def output(self):
            yield "stdout", b""
            raise KubeError(500, "InternalError", "container not found")

    failure = await Sender(Refused(), tmp_path / "unread", "word", None).run()
    assert failure == Failure("exec failed: container not found", Gravity.PASSING)


async def test_a_full_disk_moves_the_job(pod):
    (pod.tools / "tar").unlink()
    (pod.tools / "tar").write_text("#!/bin/sh\necho 'a: No space left on device' >&2; exit 2")
    (pod.tools / "tar").chmod(0o755)
    message = "its node's disk is full: a: No space left on device"
    assert await pod.deliver() == Failure(message, Gravity.LASTING)
