"""Implements `get pods` and `get events`, and finds pods by name for `logs` and `describe`."""

import re
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Generic, TypeVar

import typer

from hyperfed.errors import InvalidError, NotFoundError, UnavailableError
from hyperfed.listings import JobEvent, Pod, PodList
from hyperfed.registry import BATCH_JOB
from hyperfed_cli.output import complain, one_line, say
from hyperfed_cli.printers.listings import event_listing, pod_description, pod_listing
from hyperfed_cli.printers.views import Listing, View

if TYPE_CHECKING:
    from hyperfed import Client

T = TypeVar("T")
_POLL_SECONDS, _REST = 1, 10
_BATCH_POD = re.compile("(.+)-[bcdfghjklmnpqrstvwxz2456789]{5}")
"""A batch Job's name, and the suffix that Kubernetes generates."""
_LATE_EVENTS = timedelta(minutes=1)
"""An event may be stored some time after a later one."""


@dataclass(frozen=True)
class Choice:
    """The options that choose jobs, and how many of their pods or events to list."""

    job: str
    """As KIND/NAME, or empty for all."""
    everywhere: bool
    selector: str
    limit: int

    def __post_init__(self) -> None:
        if self.job and self.everywhere:
            raise typer.BadParameter("--for doesn't go with -A")

    def nothing(self, what: str, hub: "Client") -> str:
        place = f" for {self.job}" if self.job else f" in namespace {hub.namespace}"
        return f"No {what} found{'' if self.everywhere else place}."


def _pods(hub: "Client", choice: Choice, names: Sequence[str], cluster: str = "") -> PodList:
    if word := next((name for name in names if "/" in name), ""):
        raise typer.BadParameter(f"for the pods of a job, write --for {word}")
    if names and choice.everywhere:
        raise typer.BadParameter("a name doesn't go with -A")
    found = [
        hub.pods(
            choice.job,
            all_namespaces=choice.everywhere,
            selector=choice.selector,
            cluster=cluster,
            name=name,
            limit=choice.limit,
        )
        for name in dict.fromkeys(names) or [""]
    ]
    missing = {name: why for each in found for name, why in each.missing.items()}
    pods = [pod for each in found for pod in each.items]
    return PodList(pods, missing, any(each.truncated for each in found))


def _gaps(found: PodList) -> str:
    reasons = [why for _, why in sorted(found.missing.items())]
    more = f"; and {len(reasons) - 5} more" if len(reasons) > 5 else ""
    return f"some pods may be missing: {'; '.join(reasons[:5])}{more}" if reasons else ""


def _no_pod(hub: "Client", found: PodList, name: str) -> NotFoundError:
    text = f"no job in namespace {hub.namespace} has a pod {name}"
    return NotFoundError("; ".join(filter(None, [text, _gaps(found)])))


def _require(hub: "Client", found: PodList, names: Sequence[str]) -> None:
    if absent := set(names) - {pod.name for pod in found.items}:
        raise _no_pod(hub, found, min(absent))


def _limit_warning(found: PodList) -> str:
    advice = "use -l, --for, --cluster or --limit"
    return f"there are more than these {len(found.items):,} pods; {advice}" * found.truncated


def get_pods(
    hub: "Client", choice: Choice, names: Sequence[str], cluster: str, view: View, missing_ok: bool
) -> None:
    found = _pods(hub, choice, names, cluster)
    if not missing_ok:
        _require(hub, found, names)
    if found.items or not missing_ok:
        listing, single = pod_listing(namespaces=choice.everywhere), len(names) == 1
        nothing = choice.nothing("pods", hub)
        view.show(listing, found.items, nothing=nothing, single=single and len(found.items) == 1)
    _say_what_is_missing(found)


def _say_what_is_missing(found: PodList) -> None:
    if found.truncated:
        complain(f"warning: {_limit_warning(found)}")
    if found.missing:
        raise UnavailableError(_gaps(found))


def watch_pods(
    hub: "Client", choice: Choice, names: Sequence[str], cluster: str, view: View
) -> None:
    known: dict[Hashable, Pod] = {}
    printer = _ChangePrinter(view, pod_listing(namespaces=choice.everywhere))

    def look() -> str:
        nonlocal known
        found = _pods(hub, choice, names, cluster)
        now: dict[Hashable, Pod] = {pod.object["metadata"].get("uid"): pod for pod in found.items}
        absent = {uid: pod for uid, pod in known.items() if uid not in now}
        unsure = {u: p for u, p in absent.items() if found.truncated or p.cluster in found.missing}
        printer.show((absent[uid] for uid in absent if uid not in unsure), deleted=True)
        printer.show(pod for uid, pod in now.items() if pod != known.get(uid))
        known = unsure | now
        return _gaps(found) or _limit_warning(found)

    _poll(look)


def get_events(hub: "Client", choice: Choice, view: View, *, watch: bool) -> None:
    listing, seen = event_listing(namespaces=choice.everywhere), list[JobEvent]()

    def fetch() -> tuple[list[JobEvent], str]:
        found = hub.events(
            choice.job,
            all_namespaces=choice.everywhere,
            selector=choice.selector,
            since=seen[-1].time - _LATE_EVENTS if seen else None,
            limit=choice.limit,
        )
        warning = f"these are the last {len(found.items):,} events; use -l, --for or --limit"
        return found.items, warning * found.truncated

    if not watch:
        events, warning = fetch()
        view.show(listing, events, nothing=choice.nothing("events", hub))
        if warning:
            complain(f"warning: {warning}")
        return
    printer = _ChangePrinter(view, listing)

    def look() -> str:
        (events, warning), names = fetch(), {event.name for event in seen}
        printer.show(event for event in events if event.name not in names)
        seen[:] = events or seen
        return warning

    _poll(look)


def _poll(look: Callable[[], str]) -> None:
    """Call `look` for ever, less often if it is slow. Each new warning from it is printed."""
    warned = None
    while True:
        began = time.monotonic()
        try:
            warning = look()
        except UnavailableError as error:
            if warned is None:
                raise
            warning = f"{error}; trying again"
        if warning and warning != warned:
            complain(f"warning: {warning}")
        warned = warning
        time.sleep(max(_POLL_SECONDS, min(_REST * (time.monotonic() - began), 30)))


class _ChangePrinter(Generic[T]):
    """Prints the items of `-w` as they change. Columns only widen."""

    def __init__(self, view: View, listing: Listing[T]) -> None:
        if view.sort_by:
            raise typer.BadParameter("--sort-by doesn't go with -w")
        self._view, self._listing, self._matches = view, listing, view.matcher(listing)
        self._widths, self._headed = Counter[int](), not view.headers

    def show(self, items: Iterable[T], *, deleted: bool = False) -> None:
        rows: list[Sequence[str]] = []
        for item in filter(self._matches, items):
            if not self._view.tabular:
                self._view.show_change(self._listing, item)
                continue
            headings, cells = self._view.cells(self._listing, item)
            if deleted and "STATUS" in headings:
                cells[headings.index("STATUS")] = "Deleted"
            rows += [headings] * (not self._headed) + [list(map(one_line, cells))]
            self._headed = True
        for row in rows:
            self._widths |= Counter(dict(enumerate(map(len, row))))
        for row in rows:
            say("   ".join(cell.ljust(self._widths[at]) for at, cell in enumerate(row)).rstrip())


def describe_pods(hub: "Client", choice: Choice, names: Sequence[str]) -> None:
    found = _pods(hub, choice, names)
    _require(hub, found, names)
    if found.items:
        say("\n\n\n".join(map(pod_description, found.items)))
    else:
        complain(choice.nothing("pods", hub))
    _say_what_is_missing(found)


def job_of_pod(hub: "Client", name: str, no_job: NotFoundError | None) -> str:
    """Return the job, as KIND/NAME, that has or had this pod. `no_job` is for a bare name."""
    found = hub.pods(name=name)
    if len(jobs := sorted({pod.job for pod in found.items})) > 1:
        raise InvalidError(f"{' and '.join(jobs)} have a pod {name}; name one, and use --pod")
    if jobs:
        return jobs[0]
    if batch := _BATCH_POD.fullmatch(name):
        with suppress(NotFoundError):
            return f"{BATCH_JOB.key}/{hub.get(BATCH_JOB.key, batch[1]).name}"
    # Another pod's name is its job's with a task and an index or a suffix, and maybe a child.
    parts = name.split("-")
    for end in range(len(parts) - 2, max(len(parts) - 9, 0), -1):
        with suppress(NotFoundError):
            return hub.resolve("-".join(parts[:end]))
    raise no_job if no_job and not found.missing else _no_pod(hub, found, name)
