"""Tests the collection of bundles and the limits on uploads, on whole hubs in virtual time."""

import asyncio
import errno
import os
from contextlib import asynccontextmanager, suppress

import pytest

from hyperfed import ConfigError, InvalidError, RateLimitedError, UnavailableError, registry
from hyperfed.bundles.limits import UPLOAD_SECONDS
from hyperfed_services.bundles import store
from hyperfed_services.bundles.collector import GRACE_SECONDS, Collector
from hyperfed_services.bundles.files import Folder
from hyperfed_services.bundles.records import BundleId, all_records
from hyperfed_services.server.services import SERVICES
from hyperfed_services.settings import HubSettings
from hyperfed_services.store import format as fmt
from hyperfed_services.store.etcd import EtcdSettings, StoreFullError
from tests.sdk.manifests.builders import job_template, jobflow
from tests.services.bundles.archives import archive, digest_of, entry, using
from tests.services.objects import job
from tests.services.test_virtual_time import connect
from tests.services.virtual_hubs import VirtualHubs, apply
from tests.support import eventually
from tests.virtual_clock import VirtualClock


class Rig:
    """Its collector has a clock of its own, so that an hour passes for nothing else."""

    def __init__(self, hub, virtual, folder):
        self.hub, self.virtual, self.folder, self.clock = hub, virtual, folder, VirtualClock()
        self.collector = Collector(hub.bundles, hub.store, self.clock)

    async def upload(self, text, namespace="default", gate=None):
        data = archive(entry("a", text.encode()))

        async def chunks():
            yield data
            if gate:
                await gate.wait()

        await self.hub.bundles.upload(
            id_ := BundleId(namespace, digest_of(data)), len(data), chunks()
        )
        return id_

    async def sweep(self, after=0):
        await self.clock.advance(after)
        await self.collector.sweep()
        return set(all_records(self.hub.listers))

    @property
    def files(self):
        return list(self.folder.iterdir())


@asynccontextmanager
async def started(tmp_path):
    virtual, specs = VirtualHubs(tmp_path), [spec for spec in SERVICES if spec.name != "bundles"]
    async with virtual.start(specs=specs) as hub:
        yield Rig(hub, virtual, tmp_path / "hub" / "bundles")


async def test_a_bundle_stays_while_an_object_names_it_and_for_an_hour_more(tmp_path):
    async with started(tmp_path) as rig:
        objects = job(), job_template("unused"), jobflow()
        used = [await rig.upload(obj["kind"]) for obj in objects]
        unused, offered = await rig.upload("unused"), await rig.upload("offered")
        await apply(
            rig.hub, *(using(obj, id_.digest) for obj, id_ in zip(objects, used, strict=True))
        )
        await rig.sweep()
        assert await rig.sweep(GRACE_SECONDS - 1) == {*used, unused, offered}
        assert await rig.hub.bundles.offer(offered, 1)
        assert await rig.sweep(1) == {*used, offered}
        await rig.hub.objects.delete(registry.HYPERJOB, ("default", "llm"))
        assert await rig.sweep(GRACE_SECONDS) == set(used)
        assert await rig.sweep(GRACE_SECONDS) == set(used[1:])
        assert (len(rig.files), rig.hub.listers.discards) == (2, {})


async def test_a_child_keeps_its_bundle_after_the_job_has_dropped_it(tmp_path):
    async with started(tmp_path) as rig:
        await connect(rig.hub, "west")
        id_ = await rig.upload("code")
        [stored] = await apply(rig.hub, using(job(), id_.digest))
        await rig.virtual.clock.advance(1)
        await rig.hub.objects.delete(stored.kind, stored.name)
        assert list(rig.hub.listers.placements[stored.uid].children)
        assert id_ in rig.hub.bundles.uses
        await rig.virtual.clock.advance(1)
        assert id_ not in rig.hub.bundles.uses


@pytest.mark.parametrize("overtaken", ["apply", "collector"])
async def test_an_apply_and_the_collector_never_both_succeed(tmp_path, monkeypatch, overtaken):
    async with started(tmp_path) as rig:
        id_, etcd = await rig.upload("code"), rig.hub.store.etcd
        await rig.sweep()
        await rig.clock.advance(GRACE_SECONDS)
        commit = etcd.commit

        async def applying():
            with suppress(InvalidError):
                await apply(rig.hub, using(job(), id_.digest))

        slow, quick = (applying, rig.sweep) if overtaken == "apply" else (rig.sweep, applying)

        async def commit_late(txn):
            monkeypatch.setattr(etcd, "commit", commit)
            await quick()
            return await commit(txn)

        monkeypatch.setattr(etcd, "commit", commit_late)
        await slow()
        kept = int(overtaken == "collector")
        assert (len(rig.hub.listers.workloads), len(rig.hub.listers.bundles), len(rig.files)) == (
            kept,
        ) * 3


async def test_a_hub_with_an_emptied_store_deletes_no_file(tmp_path):
    async with started(tmp_path) as rig:
        await rig.upload("code")
        await rig.sweep()
        await rig.hub.cache.reach(
            await rig.hub.store.etcd.delete(fmt.key(fmt.BUNDLES, ""), prefix=True)
        )
        for _ in range(3):
            assert not await rig.sweep(GRACE_SECONDS)
        assert len(rig.files) == 1


async def test_a_lost_file_is_noted_until_it_is_back(tmp_path):
    async with started(tmp_path) as rig:
        id_ = await rig.upload("code")
        [file] = rig.files
        file.rename(tmp_path / "away")
        await rig.sweep()
        with pytest.raises(InvalidError, match="is missing from"):
            await apply(rig.hub, using(job(), id_.digest))
        (tmp_path / "away").rename(file)
        await rig.sweep()
        assert await apply(rig.hub, using(job(), id_.digest))


async def test_uploads_are_limited_and_one_that_was_given_up_cant_finish(tmp_path):
    async with started(tmp_path) as rig:
        gate = asyncio.Event()
        uploads = [asyncio.create_task(rig.upload(str(n), gate=gate)) for n in range(4)]
        await eventually(lambda: len(rig.hub.listers.discards) == 4)
        with pytest.raises(RateLimitedError, match="namespace default has 4 uploads"):
            await rig.upload("fifth")
        other = await rig.upload("fifth", "other")
        await apply(rig.hub, using(job(), other.digest, namespace="other"))
        await rig.sweep()
        await rig.sweep(UPLOAD_SECONDS + 1)
        gate.set()
        for error in await asyncio.gather(*uploads, return_exceptions=True):
            assert isinstance(error, UnavailableError)
        assert (await rig.sweep(), len(rig.files)) == ({other}, 1)


async def test_only_unused_bundles_count_against_a_namespace(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_MOST_UNUSED", 1)
    async with started(tmp_path) as rig:
        first = await rig.upload("first")
        with pytest.raises(StoreFullError, match=r"has 1 bundles .* that no job uses"):
            await rig.upload("second")
        await rig.upload("second", "other")
        await apply(rig.hub, using(job(), first.digest))
        await rig.upload("second")


async def test_a_full_disk_is_named_and_keeps_nothing(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    async with started(tmp_path) as rig:
        for method, fake in (("save", full), ("free_bytes", lambda _: 100 << 20)):
            with monkeypatch.context() as patch:
                patch.setattr(Folder, method, fake)
                with pytest.raises(StoreFullError, match="disk for bundles is full"):
                    await rig.upload("code")
            assert (rig.files, rig.hub.listers.bundles, rig.hub.listers.discards) == ([], {}, {})


async def test_a_hub_that_may_have_replicas_needs_a_shared_store(tmp_path):
    async with VirtualHubs(tmp_path).start(etcd=EtcdSettings(("https://127.0.0.1:1",))) as hub:
        with pytest.raises(InvalidError, match="--bundle-store s3://BUCKET/PREFIX"):
            await hub.bundles.offer(BundleId("default", digest_of(b"")), 1)
    for flags in ({"bundle_store": "gs://bucket"}, {"bundle_endpoint": "http://127.0.0.1:1"}):
        with pytest.raises(ConfigError, match="s3://BUCKET/PREFIX"):
            store.open_files(HubSettings(tmp_path, **flags))
