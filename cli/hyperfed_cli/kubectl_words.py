"""Accepts kubectl's ways to write options, and says what replaces its commands that we lack."""

from collections.abc import Iterator, Sequence
from typing import Any

from typer.core import TyperGroup, TyperOption

_ONE_HUB = "a config has one hub; choose another with --config or HYPERFED_CONFIG"
_PODS_STOP = "each cluster stops a deleted job's pods with their own grace period"
_COMMANDS = {
    "attach": "`hyperfed logs -f JOB` follows the output, and `hyperfed exec` opens a shell",
    "auth": "`hyperfed whoami` shows your roles",
    "cancel": "`hyperfed suspend JOB` stops a job and keeps it; `hyperfed delete JOB` removes it",
    "cluster-info": "use `hyperfed get clusters` and `hyperfed config view`",
    "diff": "`hyperfed plan -f FILE` and `hyperfed apply --dry-run` show what an apply would do",
    "explain": "docs/reference/manifests.md has the fields, and `hyperfed validate` checks them",
    "expose": "apply a Service, or use `hyperfed port-forward`",
    "help": "use `hyperfed --help`, or `hyperfed COMMAND --help`",
    "replace": "use `hyperfed apply -f FILE`",
    "rollout": "`hyperfed suspend` and `resume` restart a job, and `rerun` repeats an ended one",
    "top": "the hub knows requests, not use; see `hyperfed get gpus`, `get nodes` and `get queues`",
    **dict.fromkeys(("scale", "set"), "use `hyperfed edit` or `hyperfed patch`"),
    **{
        verb: f"`hyperfed cluster {verb}` does that to a whole cluster"
        for verb in ("cordon", "uncordon", "drain", "taint")
    },
    **dict.fromkeys(("use-context", "get-contexts", "current-context"), _ONE_HUB),
}
_OPTIONS = {
    **dict.fromkeys(("--context", "--kubeconfig"), _ONE_HUB),
    **dict.fromkeys(("--grace-period", "--now", "--cascade"), _PODS_STOP),
    **dict.fromkeys(("-k", "--kustomize"), "pipe `kubectl kustomize FOLDER` to `-f -`"),
    **dict.fromkeys(("-R", "--recursive"), "give each folder its own -f"),
    "--server-side": "the hub always does the applying; leave it out",
    "--watch-only": "use --watch, which first shows what is there",
    "--validate": "manifests are always checked; leave it out",
}
_TRUTH = {"true": True, "false": False}
_DRY_RUN = {"client": True, "server": True, "none": False}
_CLIENT_DRY_RUN = "--client-dry-run"


class KubectlGroup(TyperGroup):
    """The root command. It reads the whole line first, since only it sees every word."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, list(respelled(self, ctx, args)))


def respelled(command: Any, context: Any, arguments: Sequence[str]) -> Iterator[str]:
    """Yield the words as Typer takes them. Values, and the words of a user's own command, stay."""
    words = iter(arguments)
    for word in words:
        options = {
            flag: option
            for option in command.params
            if isinstance(option, TyperOption)
            for flag in (*option.opts, *option.secondary_opts)
        }
        if word == "--dry-run=client" and _CLIENT_DRY_RUN in options:
            word = _CLIENT_DRY_RUN
        flag, equals, value = word.partition("=")
        if option := options.get(flag):
            yield from _with_value(option, flag, value) if equals else [word]
            if not (equals or option.is_flag):
                yield from (each for _, each in zip(range(option.nargs), words, strict=False))
            continue
        settings = command.context_settings
        if flag in _OPTIONS and not settings.get("ignore_unknown_options"):
            context.fail(f"No such option {flag}: {_OPTIONS[flag]}.")
        yield word
        if word.startswith("-") and word != "--":
            continue
        if isinstance(command, TyperGroup):
            if command := command.get_command(context, word):
                continue
            if word in _COMMANDS:
                context.fail(f"No such command {word!r}: {_COMMANDS[word]}.")
        elif word != "--" and settings.get("allow_interspersed_args", True):
            continue
        yield from words


def _with_value(option: TyperOption, flag: str, value: str) -> list[str]:
    """Respell `-n=lab`, `--watch=true` and `--dry-run=client`."""
    if not option.is_flag:
        return [flag, value]
    meanings = _TRUTH | _DRY_RUN if flag == "--dry-run" else _TRUTH
    if value not in meanings or flag not in option.opts:
        return [f"{flag}={value}"]
    return [flag] if meanings[value] else option.secondary_opts[:1]
