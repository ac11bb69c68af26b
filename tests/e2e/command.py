"""Runs the `hyperfed` command, in a process of its own or in this one."""

import io
import re
import subprocess
import sys

import psutil
import pytest

from hyperfed_cli import main

HYPERFED = (sys.executable, "-m", "hyperfed_cli")


def run(*words, status=0, stdin=None):
    """Start a process, as a user does."""
    done = subprocess.run(
        [*HYPERFED, *map(str, words)], input=stdin, capture_output=True, text=True, timeout=200
    )
    return _checked(done, status)


def call(*words, status=0, stdin=""):
    """Like `run`, but in this process, which saves half a second of imports."""
    streams = {
        name: io.TextIOWrapper(io.BytesIO(text.encode()), encoding="utf-8")
        for name, text in {"stdin": stdin, "stdout": "", "stderr": ""}.items()
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, stream in streams.items():
            patch.setattr(sys, name, stream)
        with pytest.raises(SystemExit) as ended:
            main.run(list(map(str, words)))
    out, err = (streams[name].detach().getvalue().decode() for name in ("stdout", "stderr"))
    return _checked(subprocess.CompletedProcess(words, ended.value.code or 0, out, err), status)


def _checked(done, status):
    # A job's own traceback is quoted behind a bar.
    assert not re.search(r"^(?! *\| ).*Traceback", done.stderr, re.MULTILINE), done.stderr
    assert done.returncode == status, done.stdout + done.stderr
    return done


def processes_in(folder):
    """Every part of a sandbox names its folder on its command line."""
    commands = (p.info["cmdline"] or () for p in psutil.process_iter(["cmdline"]))
    return [" ".join(words) for words in commands if any(f"{folder}/" in word for word in words)]
