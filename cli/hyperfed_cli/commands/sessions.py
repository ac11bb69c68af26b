"""Implements `exec`, `port-forward` and `cp`, which reach into a job's pod."""

import queue
import re
import sys
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated, TextIO, cast

import typer

from hyperfed.errors import AuthError, HyperfedError, NotFoundError
from hyperfed_cli.options import ConfigOption, NamespaceOption, connect, targets
from hyperfed_cli.output import complain, say

if TYPE_CHECKING:
    from hyperfed import Client
    from hyperfed.sessions import JobPod

app = typer.Typer()

Job = Annotated[str, typer.Argument(metavar="NAME", help="A job or a pod, as NAME or KIND/NAME.")]
Pod = Annotated[str, typer.Option(metavar="NAME", help="Another pod than the job's first.")]
Task = Annotated[str, typer.Option(metavar="NAME", help="The first pod of this task or role.")]
Container = Annotated[
    str, typer.Option("--container", "-c", metavar="NAME", help="Not the default one.")
]
_PORTS = re.compile(r"(?:(\d{0,5}):)?(\d{1,5})", re.ASCII)
_IN_POD = re.compile(r"((?:\w[\w.-]*/)?\w[\w.-]*):(.*)", re.DOTALL)


def _target(hub: "Client", word: str, config: Path | None) -> str:
    from hyperfed.sessions import POD_WORDS

    kind, slash, _ = word.partition("/")
    if not slash:
        try:
            return hub.resolve(word)
        except NotFoundError:
            return f"pod/{word}"
    if kind in POD_WORDS:
        return word
    wanted = targets([word], None, None, config)
    if len(wanted) != 1:
        raise typer.BadParameter("name one job, as in `hyperjob/NAME`")
    return str(wanted[0])


def _announce(pod: "JobPod") -> "JobPod":
    if pod.several:
        complain(f"using pod {pod.pod} in {pod.cluster}; --pod or --task chooses another")
    return pod


def _unbuffered(stream: TextIO) -> IO[bytes]:
    """A thread that waits in a buffered read would keep Python from exiting."""
    file: IO[bytes] = getattr(stream.buffer, "raw", stream.buffer)
    return file


def _output(stream: TextIO, tty: bool) -> IO[bytes]:
    """Only with `-t` may a pod control the user's terminal. Files and pipes get every byte."""
    from hyperfed_cli.terminal import GuardedTerminal

    if tty or not stream.isatty():
        return _unbuffered(stream)
    return cast(IO[bytes], GuardedTerminal(_unbuffered(stream), stream.encoding))


@app.command("exec")
def exec_(
    job: Job,
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND", help="Runs without a shell.")
    ],
    stdin: Annotated[bool, typer.Option("--stdin", "-i", help="Pass standard input on.")] = False,
    tty: Annotated[bool, typer.Option("--tty", "-t", help="With -i: give it a terminal.")] = False,
    pod: Pod = "",
    task: Task = "",
    container: Container = "",
    namespace: NamespaceOption = None,
    config: ConfigOption = None,
) -> None:
    """Run a command in a job's pod, and exit with its code."""
    from hyperfed_cli.terminal import raw_terminal

    if tty and not (stdin and sys.stdin.isatty()):
        complain("warning: the command gets no terminal, since -t needs -i and a terminal as input")
        tty = False
    with connect(config, namespace) as hub:
        target = _target(hub, job, config)
        found = _announce(hub.find_pod(target, task=task, pod=pod, container=container))
        with raw_terminal(sys.stdin.fileno()) if tty else nullcontext() as terminal:
            result = hub.exec(
                found,
                command=command,
                stdin=_unbuffered(sys.stdin) if stdin else None,
                stdout=_output(sys.stdout, tty),
                stderr=_output(sys.stderr, tty),
                terminal=terminal,
            )
    # The shell sees only the low byte, which must not turn a failure into 0.
    raise typer.Exit(result.exit_code if 0 <= result.exit_code <= 255 else 255)


def _ports(word: str) -> tuple[int, int]:
    if not (match := _PORTS.fullmatch(word)):
        raise typer.BadParameter(f"write a port as 8888, 6006:80 or :8080, not {word[:40]!r}")
    local, remote = match.groups(match[2])
    return int(local or 0), int(remote)


@app.command()
def port_forward(
    job: Job,
    ports: Annotated[
        list[str], typer.Argument(metavar="[LOCAL:]PORT", help=":PORT takes a free local port.")
    ],
    address: Annotated[str, typer.Option(metavar="IP", help="Where to listen.")] = "127.0.0.1",
    pod: Pod = "",
    task: Task = "",
    namespace: NamespaceOption = None,
    config: ConfigOption = None,
) -> None:
    """Forward local ports to a job's pod, until Ctrl-C."""
    pairs, failures = list(map(_ports, ports)), queue.SimpleQueue[HyperfedError]()
    with connect(config, namespace) as hub, ExitStack() as stack:
        target = _target(hub, job, config)
        forwards = [
            stack.enter_context(
                hub.port_forward(
                    target,
                    port=remote,
                    local_port=local,
                    address=address,
                    on_error=failures.put,
                    task=task,
                    pod=pod,
                )
            )
            for local, remote in pairs
        ]
        _announce(forwards[0].pod)
        host = f"[{address}]" if ":" in address else address
        for forward, (_, remote) in zip(forwards, pairs, strict=True):
            say(f"Forwarding from {host}:{forward.port} -> {remote}")
        while not isinstance(error := failures.get(), AuthError):
            complain(f"a connection failed: {error}")
        raise error


def _has_kind(word: str, config: Path | None) -> bool:
    from hyperfed.sessions import POD_WORDS

    try:
        return word.partition("/")[0] in POD_WORDS or bool(targets([word], None, None, config))
    except typer.BadParameter:
        return False


@app.command()
def cp(
    source: Annotated[str, typer.Argument(metavar="PATH", help="A local path, or NAME:PATH.")],
    destination: Annotated[str, typer.Argument(metavar="PATH", help="The other of the two.")],
    pod: Pod = "",
    task: Task = "",
    container: Container = "",
    namespace: NamespaceOption = None,
    config: ConfigOption = None,
) -> None:
    """Copy a file or a folder to or from a job's pod."""
    from hyperfed_cli.terminal import exiting_cleanly

    out_of, into = _IN_POD.fullmatch(source), _IN_POD.fullmatch(destination)
    if not (remote := out_of or into) or (out_of and into):
        raise typer.BadParameter("write one side as NAME:PATH; begin a local path with ./ or /")
    job, path = remote.groups()
    if "/" in job and not _has_kind(job, config):
        namespace, _, job = job.partition("/")  # As in kubectl.
    with exiting_cleanly(), connect(config, namespace) as hub:
        target = _target(hub, job, config)
        found = _announce(hub.find_pod(target, task=task, pod=pod, container=container))
        if out_of:
            skipped = hub.copy_from_pod(found, source=path, destination=destination)
        else:
            skipped = hub.copy_to_pod(found, source=source, destination=path)
    for each in skipped:
        complain(f"warning: left out {each!r}, which is neither a file nor a folder")
