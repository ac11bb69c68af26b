"""Commands that read objects on the hub: `get`, `describe` and `wait`."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from hyperfed.errors import (
    ExpiredError,
    HyperfedError,
    InvalidError,
    NotFoundError,
    UnavailableError,
    WaitTimeoutError,
)
from hyperfed.registry import CLUSTER
from hyperfed_cli.options import (
    EVERY_WORKLOAD,
    AllNamespaces,
    ConfigOption,
    NamespaceOption,
    OptionalFiles,
    SelectorOption,
    Target,
    Words,
    connect,
    each_named,
    seconds,
    targets,
)
from hyperfed_cli.output import complain, dump, one_line, say, table

if TYPE_CHECKING:
    from hyperfed import Client, Resource

app = typer.Typer()
_GPUS, _NODES = ("gpus", "gpu"), ("nodes", "node", "no")
_NODES_SHOWN = 5000


class Form(StrEnum):
    JSON = "json"
    YAML = "yaml"
    WIDE = "wide"
    NAME = "name"


def _fetch(
    hub: "Client", wanted: Sequence[Target], selector: str, everywhere: bool
) -> list["Resource"]:
    found = []
    for kind, name, namespace in wanted:
        if name and (selector or everywhere):
            raise typer.BadParameter("a name doesn't go with -l or -A")
        if name:
            found.append(hub.get(kind.key, name, namespace=namespace))
        else:
            found += hub.list(kind.key, selector=selector, all_namespaces=everywhere)
    return found


@app.command()
def get(
    words: Words = None,
    files: OptionalFiles = None,
    namespace: NamespaceOption = None,
    everywhere: AllNamespaces = False,
    selector: SelectorOption = "",
    output: Annotated[
        Form | None, typer.Option("--output", "-o", help="A table if not given.")
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Then show each change.")] = False,
    cluster: Annotated[str, typer.Option(help="For gpus and nodes: only this cluster's.")] = "",
    limit: Annotated[
        int | None,
        typer.Option(min=0, help="For nodes: at most so many; 5000 if not given, 0 for all."),
    ] = None,
    config: ConfigOption = None,
) -> None:
    """List objects: hyperjobs, vcjobs, clusters, queues and more.

    `get gpus [TYPE]...` counts GPUs by type and cluster, and `get nodes` lists members' nodes.
    `get strays` lists jobs in members that a hub once created and this one doesn't know.
    """
    from hyperfed_cli.printers.tables import tables

    first, *names = words or [""]
    given = {"-w": watch, "-f": files, "-l": selector, "--cluster": cluster}
    _check_options(first, given | {"--limit": limit is not None})
    if first in (*_GPUS, *_NODES):
        from hyperfed_cli.commands.inventory import get_gpus, get_nodes

        with connect(config) as hub:
            if first in _GPUS:
                return get_gpus(hub, names, cluster, output or "")
            most = _NODES_SHOWN if limit is None else limit
            return get_nodes(hub, names, cluster, selector, most, output or "")
    if words in (["strays"], ["stray"]):
        if watch:
            raise typer.BadParameter("strays can't be watched")
        with connect(config) as hub:
            return _strays(hub, output)
    wanted = targets(words, files, namespace, config)
    with connect(config, namespace) as hub:
        if watch:
            return _watch(hub, wanted, selector, everywhere, output)
        items = _fetch(hub, wanted, selector, everywhere)
        if wanted[0].kind is CLUSTER and (strays := len(hub.strays())):
            complain(
                f"warning: the hub doesn't know {strays} of its members' jobs; see `get strays`"
            )
    if output in (Form.JSON, Form.YAML):
        objects = [item.to_dict() for item in items]
        listing = {"apiVersion": "v1", "kind": "List", "items": objects}
        dump(objects[0] if len(wanted) == 1 and wanted[0].name else listing, output or "")
    elif not items:
        place = (
            f" in namespace {hub.namespace}" if wanted[0].kind.namespaced and not everywhere else ""
        )
        sought = " or ".join(target.kind.key for target in wanted)
        sought = "workloads" if words and words[0] in EVERY_WORKLOAD else sought
        complain(f"No {sought} found{place}.")
    elif output is Form.NAME:
        say("\n".join(f"{item.type.key}/{item.name}" for item in items))
    else:
        say("\n\n".join(map(table, tables(items, wide=bool(output), namespaces=everywhere))))
    return None


def _check_options(word: str, given: Mapping[str, object]) -> None:
    useless = ["--cluster", "--limit"]
    if word in (*_GPUS, *_NODES):
        useless = ["-w", "-f", *["-l", "--limit"] * (word in _GPUS)]
    if flag := next(filter(given.get, useless), ""):
        raise typer.BadParameter(f"{flag} doesn't go with {word or 'objects'}")


def _strays(hub: "Client", output: Form | None) -> None:
    strays = hub.strays()
    if output in (Form.JSON, Form.YAML):
        dump({"items": [stray.model_dump(by_alias=True) for stray in strays]}, output or "")
    elif strays:
        rows = [(s.cluster, s.namespace, s.name, s.phase or "-", s.attempt) for s in strays]
        say(table([("CLUSTER", "NAMESPACE", "NAME", "PHASE", "ATTEMPT"), *rows]))
    else:
        complain("No strays found.")


def _watch(
    hub: "Client", wanted: Sequence[Target], selector: str, everywhere: bool, output: Form | None
) -> None:
    from hyperfed_cli.printers.tables import WatchPrinter

    if len(wanted) > 1:
        raise typer.BadParameter("-w follows one kind or one object")
    kind, name, namespace = wanted[0]
    ticker = WatchPrinter(_fetch(hub, wanted, selector, everywhere), bool(output), everywhere)
    while True:
        events = hub.watch(
            kind.key, name, namespace=namespace, all_namespaces=everywhere, selector=selector
        )
        try:
            for event in events:
                if output in (Form.JSON, Form.YAML):
                    print("---\n" * (output is Form.YAML), end="")
                    dump(event.resource.to_dict(), output or "")
                elif output is Form.NAME:
                    say(f"{kind.key}/{event.resource.name}")
                elif line := ticker.line(event.resource, deleted=event.type == "DELETED"):
                    say(line)
        except ExpiredError:
            complain("warning: the hub was away for too long; showing everything anew")


@app.command()
def describe(
    words: Words = None,
    files: OptionalFiles = None,
    namespace: NamespaceOption = None,
    everywhere: AllNamespaces = False,
    selector: SelectorOption = "",
    config: ConfigOption = None,
) -> None:
    """Show a job's children, clusters and events, and why it waits."""
    wanted = targets(words, files, namespace, config)
    with connect(config, namespace) as hub:
        texts = list(_descriptions(hub, _fetch(hub, wanted, selector, everywhere)))
    if texts:
        say("\n\n\n".join(texts))
    else:
        complain("Nothing found.")


def _descriptions(hub: "Client", items: Iterable["Resource"]) -> Iterator[str]:
    from hyperfed_cli.commands.logs import failure_text
    from hyperfed_cli.printers.descriptions import description, network_text

    available, more = True, ""
    for item in items:
        if item.type is not CLUSTER:
            failures = []
            # It may have been deleted since.
            with suppress(HyperfedError):
                failures = hub.failures(item) if item.type.runs else []
            yield description(item) + (f"\n\n{failure_text(failures)}" if failures else "")
            continue
        try:
            more = network_text(hub.network(item.name)) if available else more
        except HyperfedError as error:
            more = f"Network domains: unknown; {one_line(error)}"
            # Without a controller, the call for each further cluster would wait as long.
            available = not isinstance(error, UnavailableError)
        yield f"{description(item)}\n\n{more}"


@app.command()
def wait(
    words: Words = None,
    files: OptionalFiles = None,
    goal: Annotated[
        str, typer.Option("--for", help="condition=Completed, condition=Running, delete and so on.")
    ] = "condition=Completed",
    timeout: Annotated[str, typer.Option(help="Such as 90s or 2h; for ever if not given.")] = "",
    namespace: NamespaceOption = None,
    selector: SelectorOption = "",
    every: Annotated[bool, typer.Option("--all", help="All objects of the kind.")] = False,
    config: ConfigOption = None,
) -> None:
    """Wait for a condition. Fails as soon as it can't come."""
    from hyperfed_cli.printers.progress import WaitProgress

    prefix, _, condition = goal.removesuffix("=True").removesuffix("=true").partition("=")
    if goal != "delete" and not (prefix == "condition" and condition):
        raise typer.BadParameter("write condition=NAME or delete", param_hint="--for")
    limit = seconds(timeout, "--timeout", signed=True) if timeout else -1
    deadline = time.monotonic() + limit if limit >= 0 else None
    wanted = targets(words, files, namespace, config)
    if files and goal != "delete":
        wanted = [target for target in wanted if target.kind.runs] or wanted
    _check_condition(wanted, condition)
    with connect(config, namespace) as hub:
        named = each_named(hub, wanted, selector, every=every)
        if not named and goal != "delete":
            raise NotFoundError("nothing matches, so there is nothing to wait for")
        for target in named:
            if goal == "delete":
                _wait_until_gone(hub, target, deadline)
            else:
                with WaitProgress(str(target)) as progress:
                    hub.wait(
                        target.kind.key,
                        target.name,
                        namespace=target.namespace,
                        condition=condition,
                        timeout=None if deadline is None else deadline - time.monotonic(),
                        progress=progress.show,
                    )
            say(f"{target} condition met")


def _check_condition(wanted: Sequence[Target], condition: str) -> None:
    from hyperfed.client.wait_conditions import WaitCondition

    try:
        for target in wanted if condition else ():
            WaitCondition.of(target.kind, target.name, condition)
    except InvalidError as error:
        raise typer.BadParameter(str(error), param_hint="--for") from None


def _wait_until_gone(hub: "Client", target: Target, deadline: float | None) -> None:
    try:
        while deadline is None or time.monotonic() < deadline:
            hub.get(target.kind.key, target.name, namespace=target.namespace)
            time.sleep(0.2)
        hub.get(target.kind.key, target.name, namespace=target.namespace)
    except NotFoundError:
        return
    raise WaitTimeoutError(f"timed out waiting for {target} to be deleted")
