"""Starts and kills a sandbox's processes, called parts.

Each is recorded in the sandbox's folder, so that a later command can kill or restart it.
"""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil
from pydantic import BaseModel

from hyperfed.errors import HyperfedError, NotFoundError
from hyperfed.files import write_private
from hyperfed_sandbox.probes import Probe
from hyperfed_services.runtime.processes import Process, spawn

START_SECONDS = 120
_STOP_SECONDS = 30
_QUOTED_LINES = 15

# Our own children, held until they are reaped.
_children: dict[int, Process] = {}


class _Record(BaseModel):
    name: str
    command: list[str]
    probe: Probe | None
    detach: bool
    pid: int = 0
    born: float = 0


class Parts:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._records = folder / "parts"

    def names(self) -> list[str]:
        return sorted(record.name for record in self._read_all())

    def running(self) -> list[str]:
        return sorted(record.name for record in self._read_all() if _find(record))

    def pid(self, name: str) -> int | None:
        process = _find(self._read(name))
        return process.pid if process else None

    def log(self, name: str) -> Path:
        return self._folder / "logs" / f"{_stem(name)}.log"

    def launch(
        self, name: str, command: Sequence[str | Path], probe: Probe | None, *, detach: bool
    ) -> None:
        """Start a new part. It serves once `probe` passes, which this doesn't wait for."""
        self._spawn(_Record(name=name, command=list(map(str, command)), probe=probe, detach=detach))

    def relaunch(self, name: str) -> None:
        record = self._read(name)
        if not _find(record):
            self._spawn(record)

    def wait_until_serving(self, name: str, watching: Iterable[str] = ()) -> None:
        probe = self._read(name).probe
        self.wait_until(probe.passes if probe else lambda: True, name, watching)

    def wait_until(self, ready: Callable[[], bool], name: str, watching: Iterable[str]) -> None:
        """Wait for the part `name` to make `ready` true. Fail as soon as it or `watching` die."""
        records = [self._read(part) for part in dict.fromkeys([*watching, name])]
        deadline = time.monotonic() + START_SECONDS
        while True:
            for record in records:
                if not _find(record):
                    raise self._failure(record.name, "stopped")
            if ready():
                return
            if time.monotonic() > deadline:
                raise self._failure(name, f"isn't ready after {START_SECONDS} s")
            time.sleep(0.1)

    def kill(self, *names: str) -> None:
        """Send SIGKILL, and wait until they are dead."""
        records = [self._read(name) for name in names]
        for process in filter(None, map(_find, records)):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        deadline = time.monotonic() + _STOP_SECONDS
        for record in records:
            while _find(record):
                if time.monotonic() > deadline:
                    raise HyperfedError(f"{record.name} (process {record.pid}) survives SIGKILL")
                time.sleep(0.01)
            if record.pid in _children and _children[record.pid].poll() is not None:
                del _children[record.pid]

    def _spawn(self, record: _Record) -> None:
        log = self.log(record.name)
        log.parent.mkdir(parents=True, exist_ok=True)
        # Parts end by SIGKILL, so they can't be left to remove their temporary files.
        scratch = self._folder / "scratch"
        scratch.mkdir(exist_ok=True)
        env = _environment() | {"TMPDIR": str(scratch)}
        child = spawn(record.command, log=log, env=env, cwd=log.parent, detach=record.detach)
        try:
            record.pid, record.born = child.pid, _birth(psutil.Process(child.pid))
            write_private(self._path(record.name), record.model_dump_json())
        except BaseException:
            with child:
                child.kill()
            raise
        _children[child.pid] = child

    def _path(self, name: str) -> Path:
        return self._records / f"{_stem(name)}.json"

    def _read_all(self) -> list[_Record]:
        return [_Record.model_validate_json(p.read_bytes()) for p in self._records.glob("*.json")]

    def _read(self, name: str) -> _Record:
        records = {record.name: record for record in self._read_all()}
        if not records:
            raise NotFoundError(f"there is no sandbox in {self._folder}")
        if name not in records:
            known = ", ".join(sorted(records))
            raise NotFoundError(f"the sandbox has no part {name!r}; its parts are {known}")
        return records[name]

    def _failure(self, name: str, what: str) -> HyperfedError:
        lines = self.log(name).read_text(errors="replace").splitlines()[-_QUOTED_LINES:]
        quoted = "".join(f"\n  {line[:400]}" for line in lines)
        return HyperfedError(f"{name} {what}. The end of {self.log(name)}:{quoted or ' (empty)'}")


def _stem(name: str) -> str:
    return name.replace("/", "-")


def _birth(process: psutil.Process) -> float:
    # Linux derives the start time from the boot time, which moves whenever the clock is set.
    return process.create_time() - (psutil.boot_time() if psutil.LINUX else 0)


def _find(record: _Record) -> psutil.Process | None:
    """The live process of `record`, but never another process that reuses its pid."""
    with suppress(psutil.Error):
        process = psutil.Process(record.pid)
        # A killed process reads as a zombie while its other threads still hold ports and locks.
        dead = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
        if not dead and abs(_birth(process) - record.born) < 0.005:
            return process
    return None


def _environment() -> dict[str, str]:
    # Nothing here leaves the machine, and etcd refuses a variable that repeats one of its flags.
    return {
        name: value
        for name, value in os.environ.items()
        if not name.lower().endswith("_proxy") and not name.startswith("ETCD_")
    }
