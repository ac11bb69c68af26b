"""Reads the `hyperfed.io/` annotations, by which a workload tunes how the hub treats it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from hyperfed import marks, registry
from hyperfed.arrays.indexes import Array, parse_array
from hyperfed.bundles.limits import DIGEST_FORM, is_digest
from hyperfed.errors import InvalidError
from hyperfed.gpu_types import ANY_TYPE, spelled
from hyperfed.manifests.parsing.limits import MAX_PODS
from hyperfed.manifests.validation import names
from hyperfed.manifests.validation.report import Report, at, did_you_mean, not_among, show
from hyperfed.quantity import parse_quantity

PREFIX = "hyperfed.io/"

_MARKS = (*marks.ALL, marks.PROBES, marks.OUTLINE, marks.WORLD)
_SECONDS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ms": 1e-3}
_SECONDS |= {"s": 1, "m": 60, "h": 3600}
_TERM = re.compile(rf"([0-9]++\.?[0-9]*+|\.[0-9]++)({'|'.join(_SECONDS)})")
_DURATION = re.compile(rf"[-+]?(?:(?:{_TERM.pattern})+|0)")
_DAYS = re.compile(r"([0-9]{1,6}(?:\.[0-9]{1,6})?)d([0-9].*)?")
_SLURM_TIME = re.compile(r"(?:([0-9]{1,5})-)?([0-9]{1,6})(?::([0-9]{1,2}))?(?::([0-9]{1,2}))?")
_LONGEST_SECONDS = 2**63 / 1e9
_GPU_TYPE = re.compile("[A-Za-z0-9][A-Za-z0-9 ._-]{0,62}")
_MOST_GPU_TYPES = 16
_MOST_GPU_TOTALS = 8


class Target(NamedTuple):
    """A workload of the same namespace, with which another one has to run."""

    kind: str
    """A `Kind.key`, or "job" for either kind of Job."""
    name: str
    optional: bool = False
    """While the hub has no such workload, the other one is free."""

    @property
    def kinds(self) -> tuple[str, ...]:
        return (registry.VCJOB.key, registry.BATCH_JOB.key) if self.kind == "job" else (self.kind,)

    def __str__(self) -> str:
        return f"{self.kind}/{self.name}"


class GpuTotal(NamedTuple):
    """One alternative of the annotation `gpus`: the GPUs of all of a job's pods together."""

    gpu_type: str
    """Empty for a bare count."""
    gpus: int

    def __str__(self) -> str:
        return f"{self.gpu_type}:{self.gpus}" if self.gpu_type else str(self.gpus)


@dataclass(frozen=True, slots=True)
class Options:
    """The values of a workload's annotations. Times are in seconds."""

    spread_distinct: bool = False
    elastic: bool = False
    suspend: bool = False
    restart_on_edit: bool = False
    group_min_available: Mapping[str, int] = field(default_factory=dict, hash=False)
    min_success: int | None = None
    termination_delay: float = 600.0
    start_timeout: float = 600.0
    max_restarts: int = 3
    fails_with_pod: bool = False
    time_limit: float = 0.0
    on_cluster_loss: str = "Wait"
    cluster_loss_timeout: float = 300.0
    cluster_names: tuple[str, ...] = ()
    claimed_gpus: Mapping[str, int] = field(default_factory=dict, hash=False)
    same_cluster_as: Target | None = None
    gpu_types: tuple[str, ...] = ()
    shared_gpus: bool = False
    workdir: str = ""
    array: Array | None = None
    gpus: tuple[GpuTotal, ...] = ()
    cpus_per_gpu: int = 0
    memory_per_gpu: int = 0
    """Both in thousandths."""
    given: frozenset[str] = field(default=frozenset(), compare=False)
    """The names of the annotations that are set."""

    @property
    def fence(self) -> float:
        return self.cluster_loss_timeout if self.on_cluster_loss == "Fence" else 0.0


_DEFAULTS = Options()


def parse_duration(text: str) -> float:
    """Return the seconds of a duration as Go writes it, such as `1h30m`. Raises ValueError."""
    if not _DURATION.fullmatch(text):
        raise ValueError(f"{show(text)} is not a duration such as 90s, 10m or 1h30m")
    seconds = sum((float(amount) * _SECONDS[unit] for amount, unit in _TERM.findall(text)), 0.0)
    if seconds > _LONGEST_SECONDS:
        raise ValueError(f"{show(text)} is longer than 292 years")
    return -seconds if text.startswith("-") else seconds


def _delay(text: str) -> float:
    if (seconds := parse_duration(text)) < 0:
        raise ValueError("must not be negative")
    return seconds


def _timeout(text: str) -> float:
    if (seconds := parse_duration(text)) <= 0:
        raise ValueError("must be longer than zero")
    return seconds


def parse_time_limit(text: str) -> float:
    """Return the seconds of `4h`, `1d12h`, or Slurm's `[D-]HH:MM:SS`. Raises ValueError."""
    if slurm := _SLURM_TIME.fullmatch(text):
        if slurm[1] is None and slurm[4] is None:
            raise ValueError(f"{show(text)} is ambiguous; write units, as in 90m, or HH:MM:SS")
        days, hours, minutes, rest = map(int, slurm.groups("0"))
        seconds = ((days * 24.0 + hours) * 60 + minutes) * 60 + rest
    else:
        found = _DAYS.fullmatch(text)
        if not _DURATION.fullmatch(within_day := (found[2] or "0") if found else text):
            raise ValueError(f"{show(text)} is not a time such as 90m, 4h, 1d12h or 1-12:00:00")
        seconds = parse_duration(within_day) + (float(found[1]) * 86400 if found else 0)
    if seconds <= 0:
        raise ValueError("must be longer than zero; for no limit, leave it out")
    return seconds


def _choice(text: str, *choices: str) -> str:
    if text not in choices:
        raise ValueError(not_among(text, choices))
    return text


def _flag(text: str) -> bool:
    return _choice(text.lower(), "true", "false") == "true"


def _count(text: str, least: int = 0) -> int:
    if not re.fullmatch("[0-9]{1,9}", text) or int(text) < least:
        raise ValueError(f"{show(text)} is not a whole number of at least {least}")
    return int(text)


def _counts(text: str, each: str) -> dict[str, int]:
    counts = {}
    for part in text.split(","):
        name, equals, count = map(str.strip, part.partition("="))
        if not name or not equals or name in counts:
            raise ValueError(f"{show(text)} must name each {each}")
        counts[name] = _count(count)
    return counts


def _cluster_names(text: str) -> tuple[str, ...]:
    found = tuple(map(str.strip, text.split(",")))
    if fault := next(filter(None, map(names.dns_label, found)), ""):
        raise ValueError(f"a cluster's name {fault}")
    return found


def _gpu_types(text: str) -> tuple[str, ...]:
    found = [name.strip() for name in text.split(",", _MOST_GPU_TYPES)]
    if len(found) > _MOST_GPU_TYPES:
        raise ValueError(f"may list at most {_MOST_GPU_TYPES} types")
    for name in found:
        if not _GPU_TYPE.fullmatch(name):
            raise ValueError(f"{show(name)} is not a GPU type; write a list such as H100,A100-80GB")
    return tuple(dict.fromkeys(map(spelled, found)))


def parse_gpus(text: str) -> tuple[GpuTotal, ...]:
    """Return the alternatives of a text such as `H100:16,A100:32` or `8`. Raises ValueError."""
    entries = text.split(",", _MOST_GPU_TOTALS)
    if len(entries) > _MOST_GPU_TOTALS:
        raise ValueError(f"may list at most {_MOST_GPU_TOTALS} alternatives")
    return tuple(dict.fromkeys(map(_gpu_total, entries)))


def _gpu_total(entry: str) -> GpuTotal:
    name, colon, count = map(str.strip, entry.partition(":"))
    if not colon:
        name, count = (name, "1") if name[:1].isalpha() else (ANY_TYPE, name)
    if not (_GPU_TYPE.fullmatch(name) and re.fullmatch("[0-9]{1,9}", count)):
        raise ValueError(f"{show(entry.strip())} is not COUNT or TYPE:COUNT, such as 8 or H100:16")
    if (gpus := int(count)) > MAX_PODS:
        raise ValueError(f"{gpus:,} GPUs are over the limit of {MAX_PODS:,}")
    return GpuTotal(spelled(name) if gpus and spelled(name) != ANY_TYPE else "", gpus)


def _amount(text: str) -> int:
    if (amount := parse_quantity(text)) <= 0:
        raise ValueError("must be more than zero")
    return amount


def _digest(text: str) -> str:
    if not is_digest(text):
        raise ValueError(f"{show(text)} is not the name of an uploaded bundle, {DIGEST_FORM}")
    return text


def _target(text: str) -> Target:
    word, slash, name = text.strip().partition("/")
    if not slash:
        raise ValueError(f"{show(text)} must be KIND/NAME, such as deployment/etcd")
    if fault := names.dns_subdomain(name):
        raise ValueError(f"the name {fault}")
    try:
        kind = registry.find_kind(word)
    except InvalidError as error:
        if "." in word and not names.dns_subdomain(word.lower()):
            return Target(word.lower(), name)
        raise ValueError(f"{error}; write a kind of your own as KIND.GROUP") from None
    if not kind.workload:
        raise ValueError(f"a {kind.name} is not a workload")
    return Target("job" if word.lower() in ("job", "jobs") else kind.key, name)


_READERS: dict[str, Callable[[str], Any]] = {
    "spread": lambda text: bool(_choice(text, "Distinct")),
    "elastic": _flag,
    "suspend": _flag,
    "restart-on-edit": _flag,
    "group-min-available": lambda text: _counts(text, "group once, like trainer=1,ps=2"),
    "min-success": lambda text: _count(text, least=1),
    "termination-delay": _delay,
    "start-timeout": _timeout,
    "max-restarts": _count,
    "on-pod-failure": lambda text: _choice(text, "Continue", "Fail") == "Fail",
    "time-limit": parse_time_limit,
    "on-cluster-loss": lambda text: _choice(text, "Wait", "Failover", "Fence"),
    "cluster-loss-timeout": _timeout,
    "cluster-names": _cluster_names,
    "claimed-gpus": lambda text: _counts(text, "template once, like gpus=8"),
    "same-cluster-as": _target,
    "gpu-types": _gpu_types,
    "shared-gpus": _flag,
    "workdir": _digest,
    "array": parse_array,
    "gpus": parse_gpus,
    "cpus-per-gpu": _amount,
    "memory-per-gpu": _amount,
}
_ATTRIBUTES = {"spread": "spread_distinct", "on-pod-failure": "fails_with_pod"}


def path_of(name: str) -> str:
    return at("metadata.annotations", PREFIX + name)


def _is_option(key: str, text: object) -> bool:
    return key.startswith(PREFIX) and key not in _MARKS and isinstance(text, str)


def check_options(annotations: Mapping[str, object], report: Report) -> Options:
    """Read the options. A faulty one is reported, and keeps its default."""
    values, given = {}, set()
    for key, text in annotations.items():
        if not _is_option(key, text):
            continue
        name = key.removeprefix(PREFIX)
        if name not in _READERS:
            hint = did_you_mean(name, _READERS) or f"there are {', '.join(_READERS)}"
            report.error(path_of(name), "is not one of hyperfed's annotations", hint)
            continue
        attribute = _ATTRIBUTES.get(name, name.replace("-", "_"))
        try:
            values[attribute] = _READERS[name](str(text))
        except ValueError as error:
            report.error(path_of(name), str(error))
        given.add(name)
    return Options(**values, given=frozenset(given))


def read_options(annotations: Mapping[str, str] | None) -> Options:
    """Read the options. Raises InvalidError, though never for a checked workload."""
    if not annotations:
        return _DEFAULTS
    return _read_options(*[item for item in annotations.items() if _is_option(*item)])


@lru_cache(maxsize=256)
def _read_options(*annotations: tuple[str, str]) -> Options:
    """Many jobs have the same options, and so share one object."""
    report = Report()
    options = check_options(dict(annotations), report)
    if report.errors:
        raise InvalidError(report.errors)
    return options
