"""Tests a hub with a real control cluster: service accounts' tokens, and the bridge's changes."""

import asyncio
import json
from dataclasses import replace

import pytest
import yaml

from hyperfed import AuthError, Client, ForbiddenError, UnavailableError
from hyperfed.fleet import Fleet
from hyperfed.kube import KubeClient
from hyperfed_sandbox.members import local_members
from tests.services.hubs import Hub
from tests.services.objects import config_map
from tests.support import until

pytestmark = pytest.mark.long
_ACCOUNTS = "/api/v1/namespaces/default/serviceaccounts"


class Control:
    def __init__(self, kubeconfig):
        self.kubeconfig = kubeconfig

    def call(self, method, *arguments):
        async def call():
            async with await KubeClient.open(self.kubeconfig) as kube:
                return await getattr(kube, method)(*arguments)

        return asyncio.run(call())

    def account(self, name):
        self.call("create", _ACCOUNTS, {"metadata": {"name": name}})
        return self.token(name)

    def token(self, name, audiences=("hyperfed",), **spec):
        request = {"spec": {"audiences": list(audiences), **spec}}
        return self.call("create", f"{_ACCOUNTS}/{name}/token", request)["status"]["token"]

    def hub_flags(self):
        return "--kubeconfig", self.kubeconfig, "--bridge-kind", "none"


@pytest.fixture(scope="module")
def control(tmp_path_factory):
    fleet = Fleet.model_validate({"clusters": [{"name": "west", "nodes": []}]})
    with local_members(tmp_path_factory.mktemp("control"), fleet) as kubeconfigs:
        yield Control(kubeconfigs["west"])


@pytest.fixture(scope="module")
def reviewing(control, tmp_path_factory):
    hub = Hub(tmp_path_factory.mktemp("reviewing"), *control.hub_flags())
    yield hub.start()
    hub.close()
    assert "Traceback" not in hub.log


def grant(hub, name, account, roles):
    made = hub.client.create_token(name, roles, service_account=f"default/{account}")
    assert made.secret == ""


def test_an_account_has_the_roles_that_it_was_granted(control, reviewing, login):
    argo = login(reviewing, control.account("argo"))
    with pytest.raises(AuthError, match="default:argo has no role on this hub"):
        argo.whoami()
    grant(reviewing, "argo-reads", "argo", {"team": "viewer", "other": "viewer"})
    grant(reviewing, "argo-writes", "argo", {"team": "submitter"})
    me = argo.whoami()
    assert me.name == "system:serviceaccount:default:argo"
    assert me.roles == {"team": "submitter", "other": "viewer"}
    argo.apply(config_map(namespace="team"))
    events = argo.watch("configmap", namespace="team")
    next(events)

    reviewing.client.revoke_token("argo-writes")
    with pytest.raises(ForbiddenError):
        argo.apply(config_map(namespace="team"))
    reviewing.client.apply(config_map(value="2", namespace="team"))
    assert next(events).type == "MODIFIED"
    reviewing.client.revoke_token("argo-reads")
    with pytest.raises(AuthError, match="has no role"):
        next(events)


def test_only_a_whole_token_that_is_meant_for_the_hub_counts(control, reviewing, login):
    good = control.account("ci")
    grant(reviewing, "ci", "ci", {"team": "viewer"})
    for bad in (control.token("ci", ["vault"]), control.token("ci", []), good[:-8]):
        with pytest.raises(AuthError, match="lack the audience hyperfed"):
            login(reviewing, bad).whoami()
    with pytest.raises(AuthError, match="not valid"):
        login(reviewing, "hft1.ci.").whoami()
    assert login(reviewing, good).whoami().roles == {"team": "viewer"}


def test_a_watch_outlasts_a_renewed_token_but_not_its_account(control, reviewing, login, tmp_path):
    control.account("pod")
    grant(reviewing, "pod", "pod", {"lab": "viewer"})
    anchors = "/api/v1/namespaces/default/secrets"
    control.call("create", anchors, {"metadata": {"name": "anchor"}})
    old = control.token(
        "pod", boundObjectRef={"apiVersion": "v1", "kind": "Secret", "name": "anchor"}
    )
    (tmp_path / "token").write_text(old)
    reviewing.client.apply(config_map(namespace="lab"))

    def refused():
        try:
            return not login(reviewing, old).whoami()
        except AuthError:
            return True

    with Client(replace(reviewing.config, token="", token_file=tmp_path / "token")) as client:
        events = client.watch("configmap", namespace="lab")
        next(events)
        (tmp_path / "token").write_text(control.token("pod"))
        control.call("delete", f"{anchors}/anchor")
        until(refused)
        # Any change of tokens makes the hub check its streams now.
        grant(reviewing, "unrelated", "unrelated", {"lab": "viewer"})
        reviewing.client.apply(config_map(value="2", namespace="lab"))
        assert next(events).type == "MODIFIED"
        control.call("delete", f"{_ACCOUNTS}/pod")
        with pytest.raises(AuthError, match="control cluster refuses"):
            next(events)


def test_a_hub_that_cant_review_says_so(control, hub, own_hub, login, tmp_path):
    token = control.account("lonely")
    with pytest.raises(AuthError, match="no control cluster"):
        login(hub, token).whoami()
    # As an account with no right to create TokenReviews.
    config = yaml.safe_load(control.kubeconfig.read_text())
    config["users"][0]["user"] = {"token": control.token("lonely", [])}
    (tmp_path / "weak").write_text(yaml.safe_dump(config))
    weak = own_hub(*Control(tmp_path / "weak").hub_flags())
    grant(weak, "lonely", "lonely", {"team": "viewer"})
    with pytest.raises(UnavailableError, match="can't check tokens"):
        login(weak, token, timeout=3).whoami()
    assert "tokenreviews" in weak.log
    assert token not in weak.log


def test_the_audit_log_has_the_bridges_changes(control, own_hub, tmp_path):
    log, queues = tmp_path / "audit.log", "/apis/scheduling.volcano.sh/v1beta1/queues"
    own_hub("--kubeconfig", control.kubeconfig, "--bridge-kind", "queue", "--audit-log", log)

    def actions():
        entries = (
            e for e in map(json.loads, log.read_text().splitlines()) if e["outcome"] == "done"
        )
        return [(e["caller"], e["action"]) for e in entries if e.get("name") == "audited"]

    queue = {"apiVersion": "scheduling.volcano.sh/v1beta1", "kind": "Queue", "spec": {"weight": 1}}
    control.call("create", queues, queue | {"metadata": {"name": "audited"}})
    until(lambda: actions() == [("bridge", "create")])
    control.call("delete", f"{queues}/audited")
    until(lambda: actions() == [("bridge", "create"), ("bridge", "delete")])
