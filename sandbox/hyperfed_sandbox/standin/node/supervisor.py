"""Stands in for a container around one command: python -I supervisor.py COMMAND...

When the command ends, so does all that it started, even in other sessions. A byte on standard
input sends it SIGTERM. The end of that input, which also follows the stand-in's death, kills it.
This runs as a script, since importing the package would take longer than most commands.
"""

import ctypes
import os
import subprocess
import sys
import threading
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_START_ERROR = 128


def _kill_descendants() -> None:
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            process.kill()


def _obey(command: psutil.Process) -> None:
    while os.read(0, 1):
        with suppress(psutil.Error):
            command.terminate()
    _kill_descendants()


def main(words: list[str]) -> int:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    try:
        command = subprocess.Popen(words, stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        print(f"sandbox: can't run {words[0]}: {error.strerror}", flush=True)
        return _START_ERROR
    threading.Thread(target=_obey, args=[psutil.Process(command.pid)], daemon=True).start()
    pid = status = 0
    while pid != command.pid:
        pid, status = os.wait()
    with suppress(ChildProcessError):
        while True:
            _kill_descendants()
            os.wait()
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    os._exit(main(sys.argv[1:]))
