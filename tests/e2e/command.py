"""The `hyperfed` command, run as a user runs it."""

import subprocess
import sys

import psutil

HYPERFED = (sys.executable, "-m", "hyperfed_cli")


def run(*words, status=0, stdin=None):
    done = subprocess.run(
        [*HYPERFED, *map(str, words)], input=stdin, capture_output=True, text=True, timeout=200
    )
    assert "Traceback" not in done.stderr
    assert done.returncode == status, done.stdout + done.stderr
    return done


def processes_in(folder):
    """Every part of a sandbox names its folder on its command line."""
    commands = (p.info["cmdline"] or () for p in psutil.process_iter(["cmdline"]))
    return [" ".join(words) for words in commands if any(f"{folder}/" in word for word in words)]
