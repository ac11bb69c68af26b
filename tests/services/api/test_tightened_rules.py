"""What an earlier version stored with a warning, and this one refuses, can still be managed."""

from types import SimpleNamespace
from unittest.mock import AsyncMock

import orjson
import pytest

from hyperfed import registry
from hyperfed.errors import InvalidError
from hyperfed.manifests import check
from hyperfed.manifests.checking import check_again
from hyperfed_services.access.roles import ADMIN, acting
from hyperfed_services.api.ownership import bridged
from hyperfed_services.api.writer import ObjectWriter
from hyperfed_services.bridge.admission import Admission
from hyperfed_services.runtime.clock import SYSTEM_CLOCK
from tests.hub import builders as b
from tests.sdk.manifests.test_policies import placed, policy, recycling
from tests.services.roaming import quorum  # noqa: F401
from tests.services.store.test_leadership import store  # noqa: F401

# ruff: noqa: F811

NAME, SUSPEND = ("default", "job"), "hyperfed.io/suspend"


def job(plugins=("ray",), pods=2):
    return b.gang(pods=pods, split="static", template={"plugins": {name: [] for name in plugins}})


def as_stored():
    obj = check(job(plugins=("svc",)))[0]
    obj["spec"]["replicatedJobs"][0]["templateSpec"]["plugins"] = {"ray": []}
    return obj


async def test_a_stored_job_is_suspended_and_resumed_but_its_spec_is_not_edited(store):
    writer = ObjectWriter(store, None, SYSTEM_CLOCK)
    await writer.apply([as_stored()])
    for word in ("true", "false"):
        patch = orjson.dumps({"metadata": {"annotations": {SUSPEND: word}}})
        change, _ = await writer.patch(registry.HYPERJOB, NAME, patch)
        assert change.new.workload.options.suspend is (word == "true")
    with pytest.raises(InvalidError, match="only the pods of one child"):
        await writer.patch(registry.HYPERJOB, NAME, b'{"spec": {"minAvailable": 1}}')


async def test_a_bridged_job_stays_accepted_until_its_spec_is_edited(store):
    acting.set(ADMIN)
    writer, key = ObjectWriter(store, None, SYSTEM_CLOCK), (registry.HYPERJOB, NAME)
    await writer.take(bridged(as_stored(), "u", "control"))
    dependencies = SimpleNamespace(bring=AsyncMock(return_value=[]), attached_to=lambda _: set())
    admission = Admission(store.listers, writer, SimpleNamespace(origin="control"), dependencies)
    stored, warnings = await admission._store(key, b.annotated(job(), suspend="true"), "u", False)
    assert stored.workload.options.suspend
    assert any("only the pods of one child" in warning for warning in warnings)
    for manifest, uid in ((job(pods=4), "u"), (job(), "another")):
        with pytest.raises(InvalidError, match="only the pods of one child"):
            await admission._store(key, manifest, uid, False)


@pytest.mark.parametrize(
    "stored",
    [
        policy(preserveResourcesOnDeletion=True),
        placed(workloadAffinity={"affinity": {"groupByLabelKey": "a"}}),
        recycling("Never"),
    ],
)
def test_a_stored_policy_can_be_labelled(stored):
    labelled = check_again(b.with_metadata(stored, labels={"a": "b"}), stored)
    assert labelled["metadata"]["labels"] == {"a": "b"}
    with pytest.raises(InvalidError, match="can't be honoured"):
        check_again(stored | {"spec": stored["spec"] | {"priority": 1}}, stored)
