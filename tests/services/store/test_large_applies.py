"""Tests applies that take several transactions, on a real etcd.

`tests/simulation` has every fault.
"""

import asyncio
import base64
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import orjson
import pytest

from hyperfed import AsyncClient, Client, errors, manifests
from hyperfed.registry import CONFIG_MAP
from hyperfed.v1 import api_pb2
from hyperfed_services.api.changes import Review
from hyperfed_services.api.writer import ObjectWriter
from hyperfed_services.maintenance.archive import unpack
from hyperfed_services.runtime.clock import SYSTEM_CLOCK
from hyperfed_services.store import format as fmt
from hyperfed_services.store.etcd import StoreFullError, Txn
from hyperfed_services.store.staging import MARKERS, STAGED
from hyperfed_services.store.watch_cache import WatchCache
from tests.services.objects import config_map, job, names
from tests.services.replicas import Quorum
from tests.services.roaming import hubs, quorum  # noqa: F401
from tests.services.store.test_encryption import connected
from tests.services.store.test_leadership import store  # noqa: F401
from tests.support import until

# ruff: noqa: F811


def noise(size):
    return base64.b64encode(os.urandom(size * 3 // 4)).decode()


def checked(objects):
    return [manifests.check(obj)[0] for obj in objects]


def leftovers(keys):
    return [key for key in keys if key.startswith((MARKERS, STAGED))]


@pytest.mark.parametrize(("count", "size"), [(250, 10), (3, 900_000)])
async def test_another_hub_is_shown_a_large_apply_in_one_step(store, quorum, count, size):
    other, counts = WatchCache(store.etcd, SYSTEM_CLOCK), set()
    await other.load()
    other.listers.listen(lambda _: counts.add(len(other.listers.objects[CONFIG_MAP])))
    following = asyncio.create_task(other.follow())
    objects = checked(config_map(f"c{n}", noise(size)) for n in range(count))
    changes = await ObjectWriter(store, None, SYSTEM_CLOCK).apply(objects)
    await other.sync()
    following.cancel()
    assert counts == {0, count}
    assert leftovers(contents := quorum.contents()) == []
    for _, new in changes:
        assert new.revision == contents[fmt.object_key(new.kind, new.name)][1]
        assert other.listers.objects[CONFIG_MAP][new.name].object == new.object


async def test_an_edit_of_many_jobs_is_judged_again_if_a_placement_has_changed(store, monkeypatch):
    writer, dry_runs = ObjectWriter(store, None, SYSTEM_CLOCK), []
    await writer.apply(checked(job(f"j{n}") for n in range(130)))
    shows, dry_run = store.listers.shows, Review.changes
    placement = fmt.key(fmt.PLACEMENTS, next(iter(store.listers.workloads)))

    def counted(*arguments, **options):
        dry_runs.append((yield from dry_run(*arguments, **options)))
        return dry_runs[-1]

    monkeypatch.setattr(Review, "changes", counted)
    monkeypatch.setattr(
        store.listers,
        "shows",
        lambda keys: shows(keys) and (placement not in keys or len(dry_runs) > 1),
    )
    changes = await writer.apply(checked(job(f"j{n}", children=2) for n in range(130)))
    assert [changes] == dry_runs[1:]
    assert {s.object["metadata"]["generation"] for s in store.listers.workloads.values()} == {2}


async def test_an_object_at_the_limit_of_etcd_is_refused_and_holds_up_no_write(store, quorum):
    """Its staged value would fit into a request, and the move to its own key would not."""
    writer, name, text = (
        ObjectWriter(store, None, SYSTEM_CLOCK),
        ("default", "c" * 253),
        noise(1 << 20),
    )
    [(_, stored)] = await writer.apply(checked([config_map(name[1])]))

    def patch(length):
        return {"data": {"key": text[:length]}}

    def size(length):
        return len(fmt.Stored(stored.object | patch(length), 0, patch(length)).encoded())

    length = 1_000_000
    for _ in range(3):
        length = length * ((1536 << 10) - 850) // size(length)
    async with asyncio.timeout(60):
        with pytest.raises(errors.InvalidError, match="is too large to store"):
            await writer.patch(CONFIG_MAP, name, orjson.dumps(patch(length)))
        change, _ = await writer.patch(CONFIG_MAP, name, orjson.dumps(patch(length - 10_000)))
    assert store.listers.objects[CONFIG_MAP][name].object == change.new.object != stored.object
    assert not leftovers(quorum.contents())


def test_a_deletion_of_many_objects_is_all_or_none(hub, client):
    first, *others = client.apply([config_map(f"c{n}") for n in range(150)])
    client.delete(first)
    client.apply(config_map("c0"))
    with pytest.raises(errors.ConflictError, match="c0 has been replaced"):
        client.delete_many([*others, first])
    with pytest.raises(errors.InvalidError, match="a cluster can't be deleted together"):
        client.delete_many([*others, ("cluster", None, "west")])
    assert len(client.list("configmap")) == 150
    missing = client.delete_many([("cm", None, "absent"), *others])
    assert missing == {0: "there is no configmap absent in namespace default"}
    assert names(client.list("configmap")) == ["c0"]
    assert not leftovers(hub.stored_keys())


async def test_a_list_that_a_large_apply_overtakes_begins_again(hub, client, monkeypatch):
    def apply(value):
        client.apply([config_map(f"c{n}", value) for n in range(130)])

    apply("old")
    async with AsyncClient(hub.config) as reader:
        call, pages = reader._call, []

        async def overtaken(method, request):
            pages.append(await call(method, request))
            if len(pages) == 1:
                await asyncio.to_thread(apply, "new")
            return pages[-1]

        monkeypatch.setattr(reader, "_call", overtaken)
        items = await reader.list("configmap", page_size=100)
    assert [item.to_dict()["data"]["key"] for item in items] == ["new"] * 130


@pytest.mark.long
async def test_a_write_that_etcd_refuses_for_space_and_yet_stores_counts_as_done(tmp_path):
    with Quorum(tmp_path, f"--quota-backend-bytes={1 << 20}", size=1) as small:
        async with connected(small) as etcd:

            async def write(number):
                with suppress(StoreFullError):
                    key = fmt.key(fmt.SUMMARIES, str(number))
                    await etcd.commit(Txn({key: noise(20_000).encode()}))
                    return key

            async def writes(first):
                return [await write(number) for number in range(first, first + 20)]

            found = await asyncio.gather(*map(writes, range(0, 400, 20)))
            answers = [key for some in found for key in some]
            assert None in answers
            stored, _ = await etcd.read(fmt.PREFIX)
            assert {entry.key for entry in stored} == set(answers) - {None}


async def _kill_after(etcd, hub, writes, request):
    async with connected(etcd) as watcher:
        seen, revision = set(), await watcher.revision()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(hub.call, "Apply", request)
            async for entries in watcher.watch(fmt.PREFIX, revision):
                seen |= {e.revision for e in entries if leftovers([e.key])}
                if len(seen) >= writes:
                    hub.kill()
                    return


@pytest.mark.long
@pytest.mark.timeout(900)
def test_an_apply_of_2000_objects_is_whole_or_absent_after_a_sigkill(hubs, tmp_path):
    log, file = tmp_path / "audit.log", tmp_path / "backup"
    survivor, victim = hubs.add().start(), hubs.add("--only", "api", "--audit-log", log)
    stored, outcomes = {}, []

    def listed():
        return {item.name: item.to_dict()["data"] for item in survivor.client.list("configmap")}

    # One write opens the batch, 17 stage it, one commits it, and 34 move it.
    for version, writes in enumerate([1, 9, 19, 2, 17, 18, 35, 50]):
        data = {"key": f"{version}-{noise(2000)}"}
        objects = [config_map(f"c{n}", data["key"]) for n in range(version, version + 2000)]
        whole = stored | {obj["metadata"]["name"]: data for obj in objects}
        request = api_pb2.ApplyRequest(objects=map(orjson.dumps, objects))
        log.write_text("")
        asyncio.run(_kill_after(hubs.etcd, victim.start(), writes, request))
        survivor.client.backup(file)
        saved = unpack(file.read_bytes().splitlines(keepends=True), hubs.keys.cipher())
        values = (fmt.decode(v)["object"] for key, v in saved.items() if "/configmap/" in key)
        assert {obj["metadata"]["name"]: obj["data"] for obj in values} in (stored, whole)
        # It waits until the batch is finished or cleared.
        survivor.client.apply(job(f"after-{version}"))
        assert not leftovers(hubs.etcd.keys())
        found = listed()
        assert found in (stored, whole)
        outcomes.append("whole" if found == whole else "absent")
        if found == whole:
            assert log.read_text().count('"outcome":"started"') == 2000
        stored = found
    assert set(outcomes) == {"whole", "absent"}
    print(outcomes)


@pytest.mark.long
@pytest.mark.parametrize(("quota", "count", "size"), [(1, 2000, 2000), (16, 30, 933_000)])
def test_an_apply_that_fills_etcd_leaves_nothing(own_hub, quota, count, size):
    hub = own_hub("--etcd-quota", str(quota))
    with Client(hub.config, timeout=200) as client:
        client.apply(config_map("c0", "before"))
        with pytest.raises(errors.HyperfedError, match="etcd is full"):
            client.apply([config_map(f"c{n}", noise(size)) for n in range(count)])
    assert [item.to_dict()["data"] for item in hub.client.list("configmap")] == [{"key": "before"}]
    assert not leftovers(hub.stored_keys())

    def accepted():
        with suppress(errors.HyperfedError):
            return hub.client.apply(config_map("small"))

    until(accepted)
    assert names(hub.client.list("configmap")) == ["c0", "small"]


@pytest.mark.long
def test_an_apply_that_fills_etcd_only_after_its_commit_is_whole(own_hub):
    hub = own_hub("--etcd-quota", "16")
    with Client(hub.config, timeout=200) as client:
        client.apply([config_map(f"c{n}", noise(100_000)) for n in range(130)])
    assert len(hub.client.list("configmap")) == 130
    until(lambda: "etcd has room again" in hub.log and not leftovers(hub.stored_keys()))
    assert len(hub.start().client.list("configmap")) == 130
