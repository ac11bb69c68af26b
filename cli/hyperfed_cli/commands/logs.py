"""Implements the `logs` command, and the section on failed containers that `describe` prints."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hyperfed.errors import NotFoundError
from hyperfed_cli.options import (
    ConfigOption,
    NamespaceOption,
    connect,
    one_target,
    pod_names,
    seconds,
)
from hyperfed_cli.output import age, complain, say
from hyperfed_cli.printers import log_lines

if TYPE_CHECKING:
    from hyperfed.logs import Failure

app = typer.Typer()

_DESCRIBED_TASKS = 3


def _named(text: str, *flags: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(*flags, metavar="NAME", help=text)
    return option


@app.command()
def logs(
    words: Annotated[
        list[str], typer.Argument(metavar="OBJECT", help="JOB, POD, KIND NAME, or KIND/NAME")
    ],
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Until the job ends.")] = False,
    tail: Annotated[
        int, typer.Option(min=-1, max=2**31, metavar="N", help="Each container's last N lines.")
    ] = -1,
    since: Annotated[str, typer.Option(help="Only newer lines, such as 10m.")] = "",
    step: Annotated[str, _named("One step of a flow.")] = "",
    index: Annotated[
        int | None, typer.Option(min=0, max=2**31, metavar="N", help="One task of an array.")
    ] = None,
    child: Annotated[str, _named("One child, or one group.")] = "",
    task: Annotated[str, _named("One task or role.")] = "",
    pod: Annotated[str, _named("One pod.")] = "",
    container: Annotated[str, _named("Not the default one.", "--container", "-c")] = "",
    all_containers: Annotated[
        bool, typer.Option("--all-containers", help="Init containers and sidecars too.")
    ] = False,
    previous: Annotated[
        bool, typer.Option("--previous", "-p", help="The kept last lines of failed containers.")
    ] = False,
    attempt: Annotated[int, typer.Option(min=0, max=2**31, metavar="N", help="One attempt.")] = 0,
    prefix: Annotated[
        bool | None, typer.Option(help="Name each line's pod; by default if there may be several.")
    ] = None,
    timestamps: Annotated[bool, typer.Option("--timestamps", help="Each line's time.")] = False,
    namespace: NamespaceOption = None,
    config: ConfigOption = None,
) -> None:
    """Show what a job's pods print, in every cluster."""
    job, pod = _job_and_pod(words, pod, namespace, config)
    window = min(math.ceil(seconds(since, "--since")), 2**31) if since else 0
    with connect(config, namespace) as hub:
        batches = hub.log_batches(
            job,
            follow=follow,
            tail=None if tail < 0 else tail,
            since=window,
            step=step,
            index=index,
            child=child,
            task=task,
            pod=pod,
            container=container,
            all_containers=all_containers,
            previous=previous,
            attempt=attempt,
        )
        for lines, note, several in batches:
            if note:
                complain(note)
            elif lines:
                label = log_lines.label(lines[0], with_container=all_containers)
                label *= several if prefix is None else prefix
                stamped = (f"{n.time} " * timestamps + log_lines.shown(n.text) for n in lines)
                say("\n".join(label + line for line in stamped))


def _job_and_pod(
    words: Sequence[str], pod: str, namespace: str | None, config: Path | None
) -> tuple[str, str]:
    """A bare name is a pod's only if no job has it."""
    no_job = None
    if (names := pod_names(words)) is None:
        try:
            return str(one_target(words, namespace, config)), pod
        except NotFoundError as error:
            if pod or len(words) > 1:
                raise
            names, no_job = list(words), error
    if len(names) != 1 or pod:
        raise typer.BadParameter("name one pod")
    from hyperfed_cli.commands.listings import job_of_pod

    with connect(config, namespace) as hub:
        return job_of_pod(hub, names[0], no_job), names[0]


def failure_text(failures: Sequence["Failure"]) -> str:
    """Describe the first failure or, in an array, that of each of the first few tasks."""
    from hyperfed.logs.excerpts import excerpt

    firsts: dict[int | None, Failure] = {}
    for failure in failures:
        firsts.setdefault(failure.source.index, failure)
    shown = list(firsts.values())[:_DESCRIBED_TASKS]
    excerpts = [excerpt(each.lines) for each in shown]
    text = "\n\n".join(map(_one_failure, shown, excerpts))
    if excerpts != [list(each.lines) for each in failures]:
        text += f"\n  `hyperfed logs --previous` has all that is kept ({len(failures)} in all)"
    return text


def _one_failure(first: "Failure", quoted: Sequence[str]) -> str:
    source = first.source
    title = "First failure" if source.index is None else f"Task {source.index}"
    reason = f" ({first.reason})" if first.reason not in ("", "Error") else ""
    lines = [
        f"{title}: container {source.container} of pod {source.pod} exited with code "
        f"{first.exit_code}{reason}, {age(first.time)} ago",
        f"  Attempt {source.attempt} of {source.child}, on node {first.node} in {source.cluster}",
        *(f"  | {log_lines.shown(line)}" for line in quoted),
    ]
    if first.trouble:
        lines.append(f"  No last lines: {first.trouble}")
    return "\n".join(lines)
