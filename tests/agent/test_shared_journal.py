"""What one agent pod has seen is known to the next, which has a state folder of its own."""

import asyncio
import itertools
import random
import shutil
from types import SimpleNamespace

import pytest

from hyperfed.kube import KubeError
from hyperfed_agent.core.model import Attempt, FinishedPods, Record, Ref
from hyperfed_agent.core.resources import CONFIG_MAP
from hyperfed_agent.core.state.journal_merge import merged
from hyperfed_agent.journal import pages as journal_pages
from hyperfed_agent.journal import shared as shared_journal
from hyperfed_agent.journal.pages import LABEL, Page, Pages
from hyperfed_agent.journal.shared import SharedJournal
from hyperfed_agent.paths import path_of
from tests.agent.objects import CREATE, REMOVE, Work
from tests.agent.test_member import BRIEF, find, until_gone
from tests.support import eventually

RUNNING = Record(Ref("v1", "Job", "default", "j"), created=True, uid="u", phase="Running")
DONE = RUNNING._replace(phase="Completed", ending=True, ended=True, ends=(FinishedPods("t", 2, 0),))


def attempt(number):
    return Attempt(f"workload-{number}", "child", 1)


async def pages_in(kube, namespace):
    listing = await kube.get(path_of(CONFIG_MAP.at(namespace)), {"labelSelector": LABEL})
    return [Page.read(item) for item in listing["items"]]


async def until_stored(kube, namespace, check):
    async def stored():
        return check(Pages(await pages_in(kube, namespace)).records)

    await eventually(stored)


@pytest.fixture
async def shared(kube, namespace, spawn):
    """A running journal, whose `writes` count what it sends."""

    async def at_once(_):
        pass

    def counted(method):
        return lambda *args: journal.writes.append(args[0]) or method(*args)

    writers = {verb: counted(getattr(kube, verb)) for verb in ("create", "replace", "delete")}
    leader = SimpleNamespace(namespace=namespace, writable_for=10, until=at_once)
    journal = SharedJournal(SimpleNamespace(get=kube.get, **writers), leader)
    journal.writes = []
    await journal.load()
    spawn(journal.run())
    return journal


@pytest.mark.usefixtures("documented_rights")
async def test_an_end_survives_the_loss_of_the_pod_that_saw_it(rig, kube, namespace):
    work = Work(namespace=namespace, pod_notes=BRIEF)
    stream = await rig.start(work.order(CREATE))
    await stream.until(work, "PRESENT", "Completed")
    await eventually(lambda: stream.counts(work) == {"succeeded": 2})
    await rig.stop()
    shutil.rmtree(rig.settings.state_dir)
    await kube.delete(path_of(work.ref))
    # As a hub that had heard nothing would order.
    stream = await rig.start(work.order(CREATE))
    await stream.until(work, "DELETED", "Completed")
    assert stream.counts(work)["succeeded"] == 2
    assert await find(kube, work.ref) is None


@pytest.mark.long
async def test_a_job_is_deleted_only_once_its_end_is_stored(rig, kube, namespace, monkeypatch):
    async def refuse(*_):
        raise KubeError(403, "Forbidden", "exceeded quota")

    monkeypatch.setattr(shared_journal, "END_WAIT_SECONDS", 0.1)
    work = Work(namespace=namespace, pod_notes=BRIEF)
    with monkeypatch.context() as full:
        full.setattr(SharedJournal, "_store", refuse)
        stream = await rig.start(work.order(CREATE))
        await stream.until(work, "PRESENT", "Completed")
        stream.orders(work.order(REMOVE))
        await eventually(lambda: "its end isn't in the journal yet" in stream.child(work).message)
        await eventually(lambda: "exceeded quota" in stream.member.journal_trouble)
        assert not stream.member.trouble
        assert await find(kube, work.ref)
    await until_gone(kube, work.ref)
    assert Pages(await pages_in(kube, namespace)).records[work.key].phase == "Completed"
    await eventually(lambda: not stream.member.journal_trouble)


async def test_a_damaged_page_is_named_and_nothing_starts_without_it(rig, kube, namespace):
    page = CONFIG_MAP.at(namespace, "hyperfed-agent-journal-0")
    metadata = {"name": page.name, "labels": {LABEL: "true"}}
    await kube.create(path_of(page.at(namespace)), {"metadata": metadata, "data": {"a": "b"}})
    rig.launch()
    stream = await rig.next_stream(reported=False)
    await eventually(lambda: stream.member and f"{page.name} is damaged" in stream.member.trouble)
    assert not any(part.full for part in stream.parts)
    await kube.delete(path_of(page))
    await eventually(lambda: any(part.full for part in stream.parts))


async def test_a_burst_shares_its_writes_and_phases_cost_none(shared, kube, namespace):
    keys = [attempt(number) for number in range(1000)]
    for record in (RUNNING._replace(phase="Pending"), DONE):
        for key in keys:
            shared.write({key: record})
            await asyncio.sleep(0)
        await until_stored(kube, namespace, lambda s, r=record: s == dict.fromkeys(keys, r))
        if not record.ended:
            before = len(shared.writes)
            shared.write(dict.fromkeys(keys, RUNNING))
            shared.write({attempt("marker"): DONE})
            await shared.before_deleting(DONE.uid)
            assert len(shared.writes) == before + 1
            shared.write({attempt("marker"): None})
    assert len(shared.writes) < 30

    shared.write(dict.fromkeys(keys[1:]))

    async def compacted():
        pages = await pages_in(kube, namespace)
        few = len(pages) == 1 or sum(len(page.entries) for page in pages) < 503
        return few and Pages(pages).records == {keys[0]: DONE}

    await eventually(compacted)


async def test_pages_that_someone_deleted_are_written_again(shared, kube, namespace):
    shared.write({attempt(1): DONE})
    await shared.before_deleting(DONE.uid)
    await kube.delete(path_of(CONFIG_MAP.at(namespace)))
    shared.write({attempt(2): DONE})
    await until_stored(kube, namespace, lambda stored: stored.keys() == {attempt(1), attempt(2)})


@pytest.mark.parametrize("seed", range(5))
def test_the_pages_give_the_latest_records_after_every_write(seed, monkeypatch):
    monkeypatch.setattr(journal_pages, "PAGE_BYTES", 1500)
    monkeypatch.setattr(journal_pages, "SPARE_ENTRIES", 10)
    chance, serial = random.Random(seed), itertools.count()
    pages, member, wanted = Pages(), {}, {}

    def store(key):
        page = pages.extended([(key, wanted.get(key))])._replace(version=str(next(serial)))
        member[page.name] = page.manifest()
        pages.stored(page)

    for _ in range(150):
        key = attempt(chance.randrange(20))
        wanted[key] = chance.choice([None, DONE._replace(revision=next(serial))])
        store(key)
        while page := pages.surplus:
            for key in pages.current_in(page):
                store(key)
            del member[page.name]
            pages.deleted(page)
        found = Pages(map(Page.read, chance.sample(list(member.values()), len(member))))
        assert found.records == {key: record for key, record in wanted.items() if record}
        assert len(member) < 15


@pytest.mark.parametrize(
    ("one", "other", "both"),
    [
        (RUNNING, DONE, DONE),
        (RUNNING._replace(absent=True), DONE, DONE._replace(absent=True)),
        (RUNNING._replace(fenced=True), DONE, DONE._replace(fenced=True)),
        (Record(RUNNING.ref, gone=True), RUNNING, RUNNING),
    ],
)
def test_either_journal_may_be_the_older_one(one, other, both):
    assert merged(one, other) == merged(other, one) == both


async def test_without_rights_on_the_journal_an_agent_waits_only_if_there_is_one(
    rig, kube, namespace, monkeypatch
):
    """The first release's role may lack them, and its running jobs must still be looked after."""

    async def refuse(*_):
        raise KubeError(403, "Forbidden", "cannot list configmaps")

    work = Work(namespace=namespace)
    with monkeypatch.context() as old_role:
        old_role.setattr(SharedJournal, "_read", refuse)
        stream = await rig.start(work.order(CREATE))
        await stream.until(work, "PRESENT")
        assert "cannot list configmaps" in stream.member.journal_trouble
        assert not stream.member.trouble
    await eventually(lambda: not stream.member.journal_trouble)
    await until_stored(kube, namespace, lambda stored: work.key in stored)
    await rig.stop()
    monkeypatch.setattr(SharedJournal, "_read", refuse)
    rig.launch()
    stream = await rig.next_stream(reported=False)
    await eventually(lambda: stream.member and "cannot list" in stream.member.trouble)
    assert not any(part.full for part in stream.parts)
