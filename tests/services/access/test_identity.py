"""Work without an identity is refused, and the hub's own tasks are named in the audit log."""

import orjson
import pytest

from hyperfed import AuthError
from hyperfed.v1 import access_pb2, api_pb2
from hyperfed_hub.model.records import Outcome, Placement
from hyperfed_services.access.key_folder import replace_admin_token
from hyperfed_services.access.roles import ADMIN, acting_as
from hyperfed_services.api.service import Api
from hyperfed_services.store import format as fmt
from hyperfed_services.store.etcd import Txn
from hyperfed_services.store.seal import RESTORED
from tests.e2e.builders import job_spec, manifest
from tests.services.objects import config_map, job
from tests.services.virtual_hubs import VirtualHubs, apply
from tests.support import eventually

_NAMED = {"kind": "configmap", "name": "settings"}


def completed(log):
    entries = map(orjson.loads, log.read_bytes().splitlines())
    done = (entry for entry in entries if entry["outcome"] == "done")
    return {(e["caller"], e.get("task"), e["action"], e.get("name")) for e in done}


async def test_a_handler_that_is_reached_without_an_identity_refuses(tmp_path):
    async with VirtualHubs(tmp_path).start() as hub:
        await apply(hub, config_map("settings"))
        ca_pem = hub.keys.authority.cert_pem
        api = Api(hub.cache, hub.objects, hub.views, hub.agent_credentials, ca_pem, hub.clock)
        access, revision = hub.access.service, hub.listers.revision
        calls = [
            (api.Apply, api_pb2.ApplyRequest(objects=[orjson.dumps(job())])),
            (api.Get, api_pb2.GetRequest(**_NAMED)),
            (api.List, api_pb2.ListRequest(kind="configmap")),
            (api.Patch, api_pb2.PatchRequest(**_NAMED, patch=b'{"data": {"a": "b"}}')),
            (api.Delete, api_pb2.DeleteRequest(**_NAMED)),
            (api.CreateJoinToken, api_pb2.CreateJoinTokenRequest(cluster="west")),
            (access.CreateToken, access_pb2.CreateTokenRequest(name="t", roles={"*": "admin"})),
            (access.ListTokens, access_pb2.ListTokensRequest()),
        ]
        for handler, request in calls:
            with pytest.raises(AuthError, match="no identity"):
                await handler(request, None)
        assert hub.listers.revision == revision
        with acting_as(ADMIN):
            for handler, request in calls:
                await handler(request, None)


async def test_an_audited_write_without_an_identity_is_not_sent(tmp_path):
    async with VirtualHubs(tmp_path).start(audit_log=tmp_path / "audit") as hub:
        with pytest.raises(AuthError, match="no identity"):
            await apply(hub, config_map("settings"))
        await hub.cache.sync()
        assert not any(hub.listers.objects.values())


async def test_the_audit_log_names_each_of_the_hubs_own_tasks(tmp_path):
    virtual, log = VirtualHubs(tmp_path), tmp_path / "audit"
    async with virtual.start() as hub:
        [done] = await apply(hub, job("done"))
    ended = Placement(done.uid, "default", outcome=Outcome("Completed", "", "", at=1))
    records = {
        fmt.key(fmt.PLACEMENTS, done.uid): fmt.encode_placement(ended),
        RESTORED: fmt.encode({"restoredAt": "2030-01-01T00:00:00Z"}),
    }
    await hub.store.etcd.commit(Txn(records))
    flows = "flow.volcano.sh/v1alpha1"
    async with virtual.start(audit_log=log) as hub:
        with acting_as(ADMIN):
            template = manifest(flows, "JobTemplate", "a", spec=job_spec())
            await apply(
                hub, template, manifest(flows, "JobFlow", "f", spec={"flows": [{"name": "a"}]})
            )
        replace_admin_token(tmp_path / "pki")
        await virtual.clock.advance(2)
        # The log is synced in a thread, for which the virtual clock doesn't wait.
        await eventually(lambda: len(completed(log)) >= 6)
    assert completed(log) == {
        ("hub", "restore", "restore", None),
        ("hub", "retention", "delete", "done"),
        ("hub", "flows", "create", "f-a"),
        ("hub", "admin-token", "revoke", None),
        ("admin", None, "create", "a"),
        ("admin", None, "create", "f"),
    }


async def test_the_audit_log_names_what_replacing_the_keys_deletes(tmp_path):
    virtual, log = VirtualHubs(tmp_path), tmp_path / "audit"
    async with virtual.start() as hub:
        await apply(hub, config_map("settings"))
    (tmp_path / "pki").rename(tmp_path / "lost")
    async with virtual.start(audit_log=log, replace_keys=True):
        assert completed(log) == {("hub", "replace-keys", "delete", "settings")}
