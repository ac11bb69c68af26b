"""Builds the container of a job that runs one command, and the volumes that it mounts."""

import re
from collections.abc import Sequence

from hyperfed.errors import InvalidError, Problem
from hyperfed.jsontypes import Json
from hyperfed.manifests.validation import names
from hyperfed.manifests.validation.report import show
from hyperfed.run.options import JobOptions, each_of

CONTAINER = "main"
SHARED_MEMORY = "/dev/shm"

_VARIABLE = re.compile("[A-Za-z_][A-Za-z0-9_]*")
_VOLUME = re.compile("([^:]+):(/[^:]*)(?::(ro|rw))?")
_NO_TEXT = re.compile("[\0\ud800-\udfff]")
_BEFORE_SETUP = """\
trap 'code=$?; echo "hyperfed: --setup ended with code $code" >&2; exit $((code ? code : 1))' EXIT
hyperfed_step() { eval "$1"; }
set -e
"""
_SETUP_STEP = 'hyperfed_step "$1"; shift\n'
"""In a function, a step has its own arguments and so can't change the command."""
_AFTER_SETUP = 'trap - EXIT\nexec "$@"\n'


def refusal(flag: str, message: str, hint: str = "") -> InvalidError:
    return InvalidError([Problem(message, flag, hint)])


def command_line(command: Sequence[str], setup: Sequence[str]) -> list[str]:
    """The setup shares a shell with the command, so that its `export` and `cd` last."""
    words = [*(_literal(s, "--setup") for s in setup), *(_literal(w, "COMMAND") for w in command)]
    if not setup:
        return words
    script = _BEFORE_SETUP + _SETUP_STEP * len(setup) + _AFTER_SETUP
    return ["sh", "-c", _literal(script, "--setup"), "sh", *words]


def _literal(text: str, flag: str) -> str:
    """Escape a text for the kubelet, which expands `$(NAME)` and reads `$$` as `$`."""
    if not isinstance(text, str):
        raise refusal(flag, f"takes strings, and not {type(text).__name__}")
    if _NO_TEXT.search(text):
        raise refusal(flag, "must be UTF-8 text without NUL, which is all that a pod can take")
    return text.replace("$", "$$")


def secret_names(options: JobOptions) -> list[str]:
    return list(dict.fromkeys(_secret(text)[1] for text in each_of(options.get("secrets"))))


def _secret(text: str) -> tuple[str, str, str]:
    """Return its variable, Secret and key. No message quotes it, since it may be a value."""
    variable, equals, source = text.rpartition("=")
    name, slash, key = source.partition("/")
    sound = _VARIABLE.fullmatch(variable) and not names.data_key(key) if equals else not slash
    if not sound or names.dns_subdomain(name):
        hint = "store a value with `hyperfed create secret generic NAME --from-literal KEY=VALUE`"
        raise refusal("--secret", "must be the NAME of a Secret, or VARIABLE=NAME/KEY", hint)
    return variable, name, key


def environment(options: JobOptions) -> Json:
    """Return the container's `env` and `envFrom`."""
    own: dict[str, Json] = {}
    for name, value in (options.get("env") or {}).items():
        if not _VARIABLE.fullmatch(name):
            hint = "a name has letters, digits and '_', and doesn't start with a digit"
            raise refusal("--env", f"{show(name)} is not the name of a variable", hint)
        own[name] = {"value": _literal(value, f"--env {name}")}
    whole = []
    for variable, secret, key in map(_secret, each_of(options.get("secrets"))):
        if variable in own:
            raise refusal("--secret", f"{variable} is set twice")
        if variable:
            own[variable] = {"valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}
        else:
            whole.append({"secretRef": {"name": secret}})
    own.setdefault("PYTHONUNBUFFERED", {"value": "1"})
    variables = [{"name": name, **source} for name, source in own.items()]
    return {"env": variables} | ({"envFrom": whole} if whole else {})


def mounts_and_volumes(options: JobOptions) -> tuple[list[Json], list[Json]]:
    # A container's own /dev/shm has 64 MiB, which a DataLoader or NCCL soon fills.
    mounts: dict[str, Json] = {SHARED_MEMORY: {"name": "shm"}}
    volumes: list[Json] = [{"name": "shm", "emptyDir": {"medium": "Memory"}}]
    by_claim: dict[str, str] = {}
    for text in each_of(options.get("volumes")):
        found = _VOLUME.fullmatch(text)
        if not found or names.dns_subdomain(found[1]) or not (path := found[2].rstrip("/")):
            hint = "it mounts a PersistentVolumeClaim; --workdir sends a folder from here"
            raise refusal("--volume", f"{show(text)} is not CLAIM:/PATH or CLAIM:/PATH:ro", hint)
        if path in mounts:
            raise refusal("--volume", f"{show(path)} is mounted already")
        if (claim := found[1]) not in by_claim:
            # A pod that names one claim in two volumes never starts.
            by_claim[claim] = name = f"volume-{len(by_claim)}"
            volumes.append({"name": name, "persistentVolumeClaim": {"claimName": claim}})
        mounts[path] = {"name": by_claim[claim]} | ({"readOnly": True} if found[3] == "ro" else {})
    return [mount | {"mountPath": path} for path, mount in mounts.items()], volumes
