"""Stands in for a container around one command: python -I supervisor.py FD COMMAND...

When the command ends, so does all that it started, even in other sessions. A byte from the
descriptor FD sends it SIGTERM. The end of that input, which also follows the stand-in's death,
kills it. This runs as a script and imports little, since each import delays the command.
"""

import ctypes
import os
import signal
import sys
import threading
from contextlib import suppress

_PR_SET_CHILD_SUBREAPER = 36
_START_ERROR = 128


def _kill_descendants() -> None:
    import psutil

    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            process.kill()


def _obey(control: int, command: int) -> None:
    with suppress(OSError):
        while os.read(control, 1):
            os.kill(command, signal.SIGTERM)
    _kill_descendants()


def _start(words: list[str]) -> int:
    if pid := os.fork():
        return pid
    try:
        # Python ignores some of these, and whoever started the sandbox may ignore the others.
        for number in (
            signal.SIGPIPE,
            signal.SIGXFSZ,
            signal.SIGINT,
            signal.SIGQUIT,
            signal.SIGHUP,
        ):
            signal.signal(number, signal.SIG_DFL)
        if os.isatty(0):
            os.login_tty(0)
        else:
            os.setsid()
        os.execvp(words[0], words)
    except OSError as error:
        why = error.strerror
        if isinstance(error, FileNotFoundError) and "/" not in words[0]:
            why = f"{why}; a pod here has no image, and the PATH that `hyperfed sandbox up` had"
        print(f"sandbox: can't run {words[0]}: {why}", file=sys.stderr, flush=True)
    finally:
        os._exit(_START_ERROR)


def main(control: int, words: list[str]) -> int:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    os.set_inheritable(control, False)
    command = _start(words)
    threading.Thread(target=_obey, args=[control, command], daemon=True).start()
    pid = status = 0
    while pid != command:
        pid, status = os.wait()
    with suppress(ChildProcessError):
        os.waitpid(-1, os.WNOHANG)  # This raises if nothing is left, as is usual.
        while True:
            _kill_descendants()
            os.wait()
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    os._exit(main(int(sys.argv[1]), sys.argv[2:]))
