"""Tests uploads, downloads and the annotation `workdir` on a real hub."""

import json
import queue
import shutil
import subprocess

import grpc
import pytest

from hyperfed import AsyncClient, ForbiddenError, InvalidError, ManifestWarning, NotFoundError
from hyperfed.transport import bearer
from hyperfed.v1 import bundle_pb2 as pb
from hyperfed.v1.bundle_pb2_grpc import BundleServiceStub
from hyperfed.v1.gateway_pb2 import FetchBundleRequest
from hyperfed_services.store import format as fmt
from tests.sdk.bundles.folders import archive_of
from tests.sdk.manifests.builders import fault, job_template, jobflow
from tests.services.access.callers import login, new_token  # noqa: F401
from tests.services.agents import join
from tests.services.bundles.archives import archive, digest_of, entry, noisy_bundle, using
from tests.services.hubs import COMMAND
from tests.services.objects import job
from tests.support import until


@pytest.fixture
def bundle(tmp_path):
    with noisy_bundle(tmp_path) as packed:
        yield packed


def files(hub):
    return set((hub.folder / "bundles").iterdir())


def discards(hub):
    return [key for key in hub.stored_keys() if key.startswith(fmt.key(fmt.DISCARDS))]


def raw_upload(hub, requests):
    stub = BundleServiceStub(hub.channel)
    return stub.UploadBundle.future(requests, metadata=bearer(hub.config.token))


def begin_upload(hub, bundle):
    """Sends about half. Put None in the queue to end the requests."""
    requests, before = queue.Queue(), files(hub)
    requests.put(pb.UploadBundleRequest(offer={"name": bundle.digest, "size": bundle.size}))
    requests.put(pb.UploadBundleRequest(chunk=bundle.read(0, 400_000)))
    call = raw_upload(hub, iter(requests.get, None))
    until(lambda: files(hub) - before)
    return call, requests


def fetch(hub, credential, digest, **fields):
    responses = hub.call("FetchBundle", FetchBundleRequest(name=digest, **fields), credential)
    try:
        return b"".join(response.chunk for response in responses)
    except grpc.RpcError as error:
        return error.code()


async def test_a_bundle_is_stored_once_encrypted_and_comes_back_whole(
    hub, client, bundle, tmp_path
):
    before, steps = files(hub), []
    async with AsyncClient(hub.config) as other:
        assert await other.upload_bundle(bundle, progress=lambda *step: steps.append(step))
        await other.download_bundle(bundle.digest, tmp_path / "back")
    assert not client.upload_bundle(bundle, progress=pytest.fail)
    assert steps == [(done, bundle.size) for done in (256 << 10, 512 << 10, bundle.size)]
    assert (tmp_path / "back").read_bytes() == archive_of(bundle)
    [file] = files(hub) - before
    assert bundle.read(5000, 32) not in file.read_bytes()


def test_another_namespace_learns_nothing_of_a_bundle(hub, client, bundle, login, tmp_path):  # noqa: F811
    other = login(hub, new_token(hub, {"other": "submitter"}).secret, namespace="other")

    def answers():
        with pytest.raises(NotFoundError) as own:
            other.download_bundle(bundle.digest, tmp_path / "got")
        with pytest.raises(ForbiddenError) as foreign:
            other.download_bundle(bundle.digest, tmp_path / "got", namespace="default")
        with pytest.raises(InvalidError, match="namespace other has no bundle") as applied:
            other.apply(using(job(), bundle.digest))
        return [str(caught.value) for caught in (own, foreign, applied)]

    before = answers()
    client.upload_bundle(bundle)
    assert answers() == before
    assert not (tmp_path / "got").exists()
    assert other.upload_bundle(bundle), "it has to send the bytes itself"


@pytest.mark.parametrize("obj", [job(), job_template(), jobflow()], ids=lambda obj: obj["kind"])
def test_an_object_needs_its_bundle(client, bundle, obj):
    assert "not the name of an uploaded bundle" in fault(using(obj, "."))
    with pytest.raises(InvalidError, match=f"workdir.*default has no bundle {bundle.digest}"):
        client.apply(using(obj, bundle.digest))
    client.upload_bundle(bundle)
    [stored] = client.apply(using(obj, bundle.digest))
    patch = {"metadata": {"annotations": {"hyperfed.io/workdir": digest_of(b"")}}}
    with pytest.raises(InvalidError, match="has no bundle"):
        client.patch(stored, patch=patch)


def test_a_plan_needs_no_upload(client, bundle):
    with pytest.warns(ManifestWarning, match="has no bundle"):
        assert client.plan(using(job(), bundle.digest))


SOUND, UNSAFE = archive(entry("a", b"1")), archive(entry("../a"))


@pytest.mark.parametrize(
    ("offer", "data", "cause"),
    [
        ({"name": digest_of(b"other")}, SOUND, "has the hash"),
        ({"size": len(SOUND) + 1}, SOUND, "ended after"),
        ({"size": len(SOUND) - 1}, SOUND, "that were offered"),
        ({"size": 300 << 20}, SOUND, "256 MiB"),
        ({"namespace": "../x"}, SOUND, "the namespace"),
        ({}, UNSAFE, "../a is not a plain path"),
    ],
    ids=["hash", "short", "long", "large", "namespace", "unsafe"],
)
def test_a_faulty_upload_leaves_nothing(hub, offer, data, cause):
    before, offer = files(hub), {"name": digest_of(data), "size": len(data)} | offer
    requests = [pb.UploadBundleRequest(offer=offer), pb.UploadBundleRequest(chunk=data)]
    error = raw_upload(hub, iter(requests)).exception()
    assert (error.code(), cause in error.details()) == (grpc.StatusCode.INVALID_ARGUMENT, True)
    assert (files(hub), discards(hub)) == (before, [])


def test_an_upload_whose_client_goes_leaves_nothing(hub, client, bundle):
    before = files(hub)
    call, requests = begin_upload(hub, bundle)
    with pytest.raises(InvalidError, match="has no bundle"):
        client.apply(using(job(), bundle.digest))
    call.cancel()
    requests.put(None)
    with pytest.raises(ZeroDivisionError):
        client.upload_bundle(bundle, progress=lambda *_: 1 / 0)
    until(lambda: (files(hub), discards(hub)) == (before, []))


def test_an_agent_gets_a_bundle_only_while_it_has_a_child_that_names_it(
    hub, client, bundle, member
):
    west, east, data = member("west"), join(hub, "east"), archive_of(bundle)
    refused = grpc.StatusCode.PERMISSION_DENIED
    client.upload_bundle(bundle)
    client.upload_bundle(bundle, namespace="other")
    assert fetch(hub, west.credential, bundle.digest) is refused
    [stored] = client.apply(using(job(), bundle.digest))
    until(lambda: west.running)
    for offset in (0, 1, 256 << 10, 300_000, len(data)):
        assert fetch(hub, west.credential, bundle.digest, offset=offset) == data[offset:]
    assert fetch(hub, west.credential, bundle.digest, namespace="other") is refused
    assert fetch(hub, east, bundle.digest) is refused
    with noisy_bundle(hub.log_path.parent, 10) as edited:
        client.upload_bundle(edited)
    with pytest.raises(InvalidError, match=r"workdir.*can't change while"):
        client.apply(using(job(), edited.digest))
    west.finish()
    client.wait(stored)
    with pytest.raises(InvalidError, match=r"workdir.*has ended as Completed"):
        client.apply(using(job(), edited.digest))
    assert fetch(hub, west.credential, bundle.digest) is refused


def test_an_altered_file_is_never_sent_and_an_upload_mends_it(hub, client, bundle, tmp_path):
    before = files(hub)
    client.upload_bundle(bundle)
    [stored], [file] = client.apply(using(job(), bundle.digest)), files(hub) - before
    file.write_bytes(file.read_bytes()[::-1])
    with pytest.raises(NotFoundError, match="is damaged"):
        client.download_bundle(bundle.digest, tmp_path / "back")
    assert client.get(stored).status.events[-1].reason == "BundleMissing"
    assert client.upload_bundle(bundle)
    client.download_bundle(bundle.digest, tmp_path / "back")
    assert "BundleMissing" not in [event.reason for event in client.get(stored).status.events]


@pytest.mark.variant
def test_a_killed_hub_clears_its_upload_and_a_whole_one_is_audited(own_hub, bundle, tmp_path):
    hub = own_hub("--audit-log", log := tmp_path / "audit.log")
    _, requests = begin_upload(hub, bundle)
    hub.stop()
    requests.put(None)
    hub.start()
    until(lambda: not (files(hub) or discards(hub)))
    assert hub.client.upload_bundle(bundle)
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    [made] = [line for line in lines if (line["action"], line["outcome"]) == ("create", "done")]
    expected = {"caller": "admin", "kind": "bundle", "namespace": "default", "name": bundle.digest}
    assert expected.items() <= made.items()


@pytest.mark.long
def test_a_restore_without_the_files_says_so_until_they_are_back(own_hub, bundle, tmp_path):
    hub = own_hub()
    hub.client.upload_bundle(bundle)
    [stored] = hub.client.apply(using(job(), bundle.digest))
    hub.client.backup(backup := tmp_path / "hub.backup")
    hub.stop()
    shutil.move(hub.folder / "bundles", tmp_path / "saved")
    shutil.rmtree(hub.folder / "etcd")
    subprocess.run([*COMMAND, "restore", backup, "--data-dir", hub.folder], check=True)
    hub.start()

    def warnings():
        return [e.message for e in hub.client.get(stored).status.events if e.type == "Warning"]

    until(lambda: any("after a restore without it" in text for text in warnings()))
    hub.client.suspend(stored)
    with pytest.raises(InvalidError, match="is missing from"):
        hub.client.apply(using(job("new"), bundle.digest))
    shutil.copytree(tmp_path / "saved", hub.folder / "bundles", dirs_exist_ok=True)
    assert not hub.client.upload_bundle(bundle)
    hub.client.download_bundle(bundle.digest, tmp_path / "back")
    assert not any("bundle" in text for text in warnings())
