"""Gives one reader the saved logs of pods that are gone, less the lines that it has had."""

import asyncio
import bisect
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Collection, Iterable, Iterator
from contextlib import aclosing, suppress

from hyperfed.errors import NotFoundError, UnavailableError
from hyperfed.logs import MOST_POSITIONS, note_position
from hyperfed.logs.lines import Lines, last_time
from hyperfed.v1 import logs_pb2 as pb
from hyperfed.v1.inquiry_pb2 import AwaitLogsQuestion, Question, SavedLog
from hyperfed_hub.model.text import counted, listed
from hyperfed_services.api.agent_proxy import AgentProxy
from hyperfed_services.logs.scope import Owner, Scope
from hyperfed_services.runtime.clock import Clock, yield_to_loop
from hyperfed_services.saved_logs.entries import Entry, short, short_container
from hyperfed_services.saved_logs.store import LogStore

Name = tuple[str, int]
"""An attempt: its child's name, as in a file's name, and its number."""
_WAIT_SECONDS = 5
_LIST_SECONDS = 30
_PAUSE_SECONDS, _REST = 1, 10
_INLINE_BYTES = 16 << 10


def name_of(origin: pb.LogOrigin) -> Name:
    return short(origin.child), origin.attempt


class SavedReading:
    """`positions` is shared with the reading of live logs, so each resumes after the other."""

    def __init__(
        self,
        store: LogStore | None,
        proxy: AgentProxy,
        scope: Scope,
        request: pb.LogsRequest,
        positions: dict[str, str],
        clock: Clock,
    ) -> None:
        self._store, self._proxy, self._scope, self._clock = store, proxy, scope, clock
        self._request, self._choice, self._positions = request, request.choice, positions
        seconds = request.choice.since_seconds
        self._since = int((clock.now() - seconds) * 1e9) if seconds else 0
        self.present = [name_of(run.origin) for run in scope.runs()]
        self.latest = dict(sorted(self.present))
        """The latest attempt of each child, when the reading began. Earlier ones aren't shown."""
        self.fitted = False
        self._failed: set[str] = set()
        """The containers whose last lines were shown from a stored failure."""
        self.due_at = 0.0
        self._versions: dict[str, int] = {}
        self._listed: dict[str, dict[Name, list[Entry]]] = {}
        self._done: dict[str, set[Entry]] = defaultdict(set)
        self._tailed: set[Entry] = set()
        self._live: dict[tuple[Name, str], str] = {}
        """The UID of each pod that was read live, by its attempt and its name."""
        self._first, self._trouble = True, ""
        self._containers: dict[str, str] = {}
        """The names of containers, by the digests that stand for long ones in a file's name."""
        for container in {source.partition("/")[2] for source in positions}:
            self._note_container(container)

    def _note_container(self, name: str) -> None:
        if (stored := short_container(name)) != name and len(self._containers) < MOST_POSITIONS:
            self._containers[stored] = name[:200]

    def _source(self, entry: Entry) -> str:
        return f"{entry.instance}/{self._containers.get(entry.container, entry.container)}"

    def note_failed(self, source: str) -> None:
        self._failed.add(source)
        self._note_container(source.partition("/")[2])

    def note_live(self, origin: pb.LogOrigin, lines: pb.LogLines) -> None:
        self._note_container(lines.container)
        self._live[name_of(origin), short(lines.pod)] = lines.source[:200].partition("/")[0]
        if len(self._live) > MOST_POSITIONS:
            del self._live[next(iter(self._live))]

    def look_again(self, owner: str) -> None:
        self._versions.pop(owner, None)

    def sources(self, owner: str, origin: pb.LogOrigin) -> set[str]:
        """The attempt's containers of which lines were saved, at the last look."""
        entries = self._listed.get(owner, {}).get(name_of(origin), ())
        return {self._source(each) for each in entries if each.end}

    async def read(self, unread: Callable[[], Collection[Name]]) -> AsyncGenerator[pb.LogsResponse]:
        """Yields what is new. `unread` gives the attempts whose live logs have to come first."""
        owners, spent = self._scope.owners(self._clock.now()), 0.0
        for owner in owners:
            if self._versions.get(owner.uid) == owner.version:
                continue
            self._versions[owner.uid], began = owner.version, self._clock.monotonic()
            try:
                entries = await self._list(owner)
                spent += self._clock.monotonic() - began
                async with aclosing(self._read_new(owner, entries, unread())) as responses:
                    async for response in responses:
                        yield response
            except UnavailableError as error:
                self.look_again(owner.uid)
                spent += self._clock.monotonic() - began
                if complaint := self._complaint(f"the hub can't read saved logs: {error}"):
                    yield complaint
                break
        self._first = False
        self.due_at = self._clock.monotonic() + _PAUSE_SECONDS + min(_REST * spent, _LIST_SECONDS)

    def _complaint(self, trouble: str) -> pb.LogsResponse | None:
        """While the job runs, its pods may well have all that was asked for."""
        lasting = self._scope.over or self._request.attempt
        before, self._trouble = self._trouble, "gap" if lasting else "note"
        if before == self._trouble:
            return None
        return pb.LogsResponse(gap=trouble) if lasting else pb.LogsResponse(note=trouble)

    async def _list(self, owner: Owner) -> list[Entry]:
        if not self._store:
            return []
        with suppress(TimeoutError):
            async with self._clock.timeout(_WAIT_SECONDS):
                await asyncio.gather(*(self._await_agent(c, owner.uid) for c in owner.clusters))
        try:
            async with self._clock.timeout(_LIST_SECONDS):
                return self._scope.of_chosen_tasks(await self._store.entries(owner.uid))
        except TimeoutError:
            raise UnavailableError(f"its store gave no answer in {_LIST_SECONDS} s") from None

    async def _await_agent(self, cluster: str, uid: str) -> None:
        """Pods go before their logs have reached the hub."""
        answers = self._proxy.ask(cluster, Question(await_logs=AwaitLogsQuestion(uid=uid)))
        with suppress(UnavailableError):
            async with aclosing(answers):
                async for _ in answers:
                    pass

    async def _read_new(
        self, owner: Owner, entries: list[Entry], unread: Collection[Name]
    ) -> AsyncGenerator[pb.LogsResponse]:
        attempts = self._listed[owner.uid] = defaultdict(list)
        for entry in entries:
            attempts[entry.child, entry.attempt].append(entry)
        done = self._done[owner.uid]
        done.intersection_update(entries)
        if self._first:
            self._begin(owner, entries)
            for note in self._absences(owner, entries):
                yield pb.LogsResponse(note=note)
        fresh = (own for name, own in attempts.items() if name not in unread and set(own) - done)
        for own in sorted(fresh, key=lambda own: _order(own[0])):
            new = [entry for entry in sorted(own, key=_order) if entry not in done]
            async with aclosing(self._read_attempt(owner, own, new)) as responses:
                async for response in responses:
                    yield response
            await yield_to_loop()

    def _begin(self, owner: Owner, entries: list[Entry]) -> None:
        self._tailed.update(entries)
        highest = max((entry.attempt for entry in entries), default=0)
        highest = max([highest, *(self.latest.get(short(name), 0) for name in owner.children)])
        present = set(map(short, owner.children))
        for entry in entries:
            # A split that is laid out afresh may have fewer children than before.
            dropped = present and entry.child not in present
            attempt = highest if dropped else entry.attempt
            self.latest[entry.child] = max(self.latest.get(entry.child, 0), attempt)

    def _absences(self, owner: Owner, entries: list[Entry]) -> Iterator[str]:
        if count := self._scope.tasks_without_logs({entry.number for entry in entries}):
            yield f"no log is saved of {counted(count, 'task')} that ended earlier"
        names = {(short(child), attempt) for child, attempt in owner.ended}
        names -= {*self.present, *self._listed[owner.uid]}
        absent = [f"attempt {n} of {child}" for child, n in sorted(filter(self.is_chosen, names))]
        if absent and entries and not (self._request.child or self._choice.pod):
            yield f"no log is saved of {listed(absent)}"

    def is_chosen(self, name: Name) -> bool:
        if self._request.attempt:
            return name[1] == self._request.attempt
        return name[1] >= self.latest.get(name[0], 0)

    def _is_wanted(self, entry: Entry, instances: dict[str, str]) -> bool:
        """`instances` has the UID of the last saved pod of each name."""
        choice, name = self._choice, (entry.child, entry.attempt)
        if (source := self._source(entry)) in self._positions:
            return last_time(self._positions[source].encode()) < entry.end
        # A member's controller may have replaced the pod within the attempt.
        last = self._live.get((name, entry.pod), instances[entry.pod])
        container = short_container(choice.container) if choice.container else ""
        return (
            self.is_chosen(name)
            and (entry.instance == last or bool(self._request.attempt))
            and (not choice.pod or short(choice.pod) == entry.pod)
            and container in ("", entry.container)
            and bool(container or choice.all_containers or entry.default)
            and source not in self._failed
        )

    async def _read_attempt(
        self, owner: Owner, own: list[Entry], new: Iterable[Entry]
    ) -> AsyncGenerator[pb.LogsResponse]:
        assert self._store
        instances = {entry.pod: entry.instance for entry in sorted(own, key=_order)}
        shown: SavedLog | None = None
        for entry in new:
            if self._is_wanted(entry, instances):
                try:
                    saved = await self._store.read(owner.uid, entry)
                except NotFoundError as error:
                    yield pb.LogsResponse(gap=f"can't read the log of pod {entry.pod}: {error}")
                else:
                    saved.origin.step = owner.step
                    if self._scope.covers_saved(owner, entry, saved):
                        self.fitted, shown = True, saved
                        for response in await self._responses(entry, saved):
                            yield response
            self._done[owner.uid].add(entry)
        if shown and shown.pods > len(instances) and not self._choice.pod:
            origin = shown.origin
            note = f"{origin.child}: the logs of {len(instances)} of {shown.pods:,} pods are saved"
            yield pb.LogsResponse(origin=origin, note=note)

    async def _responses(self, entry: Entry, saved: SavedLog) -> list[pb.LogsResponse]:
        choice, lines, origin = self._choice, saved.lines, saved.origin
        position, count = self._positions.get(lines.source, ""), lines.text.count(b"\n")
        tailed = not position and (entry in self._tailed or not choice.follow)
        choose = lines, position, choice.tail if tailed and choice.HasField("tail") else None
        if len(lines.text) < _INLINE_BYTES:
            _choose_lines(*choose, self._since)
        else:
            await asyncio.to_thread(_choose_lines, *choose, self._since)
        subject = f"pod {lines.pod}" + f", container {lines.container}" * (not entry.default)
        responses = [pb.LogsResponse(origin=origin, lines=lines)]
        if saved.cut and lines.text.count(b"\n") >= count:
            note = f"{subject}: earlier lines were cut; the hub saved the last {count:,}"
            responses.insert(0, pb.LogsResponse(origin=origin, note=note))
        if saved.trouble:
            what = "its saved log is incomplete" if entry.end else "its log wasn't saved"
            note = f"{subject}: {what}: {saved.trouble}"
            responses.append(pb.LogsResponse(origin=origin, note=note))
        if not lines.position:
            return [response for response in responses if response.note]
        self._note_container(lines.container)
        note_position(self._positions, lines)
        return responses


def _order(entry: Entry) -> tuple[object, ...]:
    """By length first, so that worker-10 comes after worker-9."""
    child = entry.number, entry.attempt, len(entry.child), entry.child
    return *child, entry.pod.rpartition("-")[0], len(entry.pod), entry.pod, entry.end


def _choose_lines(lines: pb.LogLines, position: str, tail: int | None, since: int) -> None:
    """Leaves in `lines` those that the reader has asked for and hasn't had."""
    splitter = Lines(position)
    whole = (splitter.feed(lines.text) + splitter.finish()).split(b"\n")[:-1]
    start = bisect.bisect_left(whole, since, key=last_time) if since else 0
    start = start if tail is None else max(start, len(whole) - tail)
    lines.text = b"".join(line + b"\n" for line in whole[start:])
    lines.position = splitter.position
