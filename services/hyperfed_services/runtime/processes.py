"""Finds free loopback ports, and starts child processes that don't outlive their parent."""

import errno
import os
import queue
import random
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from functools import cache
from pathlib import Path

from hyperfed.errors import HyperfedError

Process = subprocess.Popen[bytes]

_LOWEST_PORT = 10_000
_given: set[int] = set()
_claims: list[int] = []
_MOST_CLAIMS = 64
_lock = threading.Lock()

# Runs in the child, and then becomes the program. A `preexec_fn` would do the same with less,
# but it can deadlock in a parent with threads, and gRPC always has some.
_TETHER = """
import ctypes, os, signal, sys, time
parent, child = int(sys.argv[1]), os.getpid()
if sys.platform == "linux":
    ctypes.CDLL(None).prctl(1, ctypes.c_ulong(signal.SIGKILL))  # PR_SET_PDEATHSIG
elif os.fork() == 0:
    while os.getppid() == child:
        try:
            os.kill(parent, 0)
        except OSError:
            os.kill(child, signal.SIGKILL)
        time.sleep(0.2)
    os._exit(0)
if os.getppid() != parent:
    sys.exit(1)
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
try:
    os.execvp(sys.argv[2], sys.argv[2:])
except OSError as error:
    sys.exit(f"can't run {sys.argv[2]}: {error.strerror}")
"""


def free_port() -> int:
    """A loopback port that nothing listens on, and that this process wasn't given before.

    It is outside the range that the kernel uses for outgoing connections, so a server that is
    killed finds it still free when it starts again.
    """
    ephemeral = _ephemeral_ports()
    # Not the shared generator: two processes that seeded it alike would pick the same ports.
    chance = random.SystemRandom()
    with _lock:
        for attempt in range(2000):
            port = chance.randrange(_LOWEST_PORT, 65536)
            # Some hosts make every port ephemeral. There, one that is free now has to do.
            usable = port not in _given and (port not in ephemeral or attempt > 1000)
            if usable and _is_free(port) and _claim(port):
                _given.add(port)
                return port
    raise HyperfedError("found no free port on 127.0.0.1")


def _claim(port: int) -> bool:
    """Reserves a port against other hyperfed processes until its server has bound it."""
    if sys.platform != "linux":
        return True
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(f"\0hyperfed-port-{port}")
    except OSError as error:
        claim.close()
        return error.errno != errno.EADDRINUSE
    _claims.append(claim.detach())
    if len(_claims) > _MOST_CLAIMS:
        os.close(_claims.pop(0))
    return True


def _ephemeral_ports() -> range:
    try:
        low, high = Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()
    except (OSError, ValueError):
        return range(32768, 65536)
    return range(int(low), int(high) + 1)


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True


def spawn(
    command: Sequence[str | Path],
    *,
    log: Path | None = None,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    detach: bool = False,
) -> Process:
    """Start `command`, with its output appended to `log` or else mixed with ours.

    It dies with this process, even on SIGKILL, unless `detach` is set. It has a session of its
    own, so a terminal's Ctrl-C reaches only the caller, who decides in what order things stop.
    """
    tether = [] if detach else [sys.executable, "-I", "-S", "-c", _TETHER, str(os.getpid())]
    with log.open("ab") if log else nullcontext() as output:

        def start() -> Process:
            return subprocess.Popen(
                [*tether, *map(str, command)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=env,
                cwd=cwd,
                start_new_session=True,
            )

        started: Future[Process] = Future()
        with _lock:
            _spawner(os.getpid()).put((start, started))
        try:
            return started.result()
        except OSError as error:
            raise HyperfedError(f"can't run {command[0]}: {error.strerror}") from error
        except KeyboardInterrupt:
            # The caller will never learn of this child, so it can't be left to end it.
            with started.result() as orphan:
                orphan.kill()
            raise


_Requests = queue.SimpleQueue[tuple[Callable[[], Process], Future[Process]]]


@cache
def _spawner(pid: int) -> _Requests:
    """The thread that starts all children, one for each `pid` since a fork has no threads.

    The kernel kills a child when the *thread* that started it ends, so this one never does.
    """
    requests: _Requests = queue.SimpleQueue()

    def serve() -> None:
        while True:
            start, started = requests.get()
            try:
                started.set_result(start())
            except Exception as error:
                started.set_exception(error)

    threading.Thread(target=serve, name=f"spawner-{pid}", daemon=True).start()
    return requests
