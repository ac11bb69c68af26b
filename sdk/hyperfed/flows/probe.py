"""Describes the probes by which a step waits for the pods of its targets."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import asdict, astuple, dataclass
from typing import Literal

import orjson

from hyperfed import marks
from hyperfed.jsontypes import Json


@dataclass(frozen=True, slots=True, order=True)
class Probe:
    kind: Literal["status", "http", "tcp"]
    task: str = ""
    """Empty for every task of the target."""
    phase: str = ""
    """For `status`: a pod phase."""
    port: int = 0
    path: str = ""
    header_name: str = ""
    header_value: str = ""

    @property
    def id(self) -> str:
        """The name of the probe in reports and statuses."""
        return hashlib.blake2b(orjson.dumps(astuple(self)), digest_size=6).hexdigest()

    def __str__(self) -> str:
        what = {
            "status": f"phase {self.phase}",
            "http": f"HTTP GET :{self.port}{self.path}",
            "tcp": f"TCP port {self.port}",
        }[self.kind]
        return f"{what} of task {self.task}" if self.task else what


def probes_in(probe: Json) -> tuple[Probe, ...]:
    """Read a step's `dependsOn.probe`."""
    found = [
        *(
            Probe("status", item.get("taskName", ""), phase=_pod_phase(item["phase"]))
            for item in probe.get("taskStatusList", ())
        ),
        *map(_http, probe.get("httpGetList", ())),
        *(
            Probe("tcp", item.get("taskName", ""), port=item["port"])
            for item in probe.get("tcpSocketList", ())
        ),
    ]
    return tuple(dict.fromkeys(found))


def _pod_phase(phase: str) -> str:
    """Accept Completed for Succeeded, as kubectl shows a pod and Volcano a job."""
    return "Succeeded" if phase.lower() == "completed" else phase.capitalize()


def _http(item: Json) -> Probe:
    header = item.get("httpHeader", {})
    return Probe(
        "http",
        item.get("taskName", ""),
        port=item.get("port", 80),
        path="/" + item.get("path", "").removeprefix("/"),
        header_name=header.get("name", ""),
        header_value=header.get("value", ""),
    )


def write_probes(probes: Iterable[Probe]) -> str:
    """Return the value of the annotation `marks.PROBES`."""
    items = [{k: v for k, v in asdict(probe).items() if v} for probe in sorted(set(probes))]
    return orjson.dumps(items).decode()


def read_probes(annotations: Mapping[str, str]) -> tuple[Probe, ...]:
    return tuple(Probe(**item) for item in orjson.loads(annotations.get(marks.PROBES, "[]")))
