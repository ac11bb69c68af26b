"""Tests a token's life, and what its bearer sees."""

import re
from dataclasses import replace

import orjson
import pytest

from hyperfed import AuthError, Client, ConflictError, ForbiddenError, InvalidError, registry
from hyperfed.transport import bearer
from hyperfed.v1 import api_pb2, gateway_pb2
from hyperfed.v1.api_pb2_grpc import ApiServiceStub
from hyperfed_services.maintenance.archive import unpack
from hyperfed_services.store import format as fmt
from tests.sdk.manifests.builders import manifest, with_metadata
from tests.services.access.callers import new_token
from tests.services.objects import config_map, job, names, secret
from tests.services.roaming import hubs, hyperfed, quorum  # noqa: F401
from tests.support import until

# ruff: noqa: F811


def test_the_hub_keeps_and_shows_no_secret_of_a_token(hub, tmp_path):
    token = new_token(hub, {"team": "viewer"})
    [listed] = (item for item in hub.client.tokens() if item.name == token.name)
    assert listed == token.model_copy(update={"secret": ""})
    assert (token.expires_at - token.created_at).days == 90
    hub.client.backup(tmp_path / "backup")
    with (tmp_path / "backup").open("rb") as lines:
        record = unpack(lines, hub.cipher)[fmt.key(fmt.TOKENS, token.name)]
    random_part = token.secret.rpartition(".")[2]
    assert random_part not in f"{fmt.decode(record)} {hub.log} {token!r}"


def test_lists_and_watches_across_namespaces_show_only_the_callers(hub, client, login):
    places = ("a", "b", "c")
    client.apply([config_map(place, namespace=place) for place in places])
    client.apply([manifest(registry.NAMESPACE, place) for place in places])
    mine = login(hub, new_token(hub, {"a": "viewer", "c": "submitter"}).secret)
    listing = mine.list("configmap", all_namespaces=True, page_size=1)
    assert names(listing) == names(mine.list("namespace")) == ["a", "c"]
    client.delete("configmap", "b", namespace="b")
    client.apply([config_map("new", namespace=place) for place in ("b", "c")])
    events = mine.watch("configmap", all_namespaces=True, resource_version=listing.resource_version)
    first = next(events)
    client.apply(config_map("newer", namespace="b"))
    client.delete("configmap", "a", namespace="a")
    seen = [(event.type, event.resource.namespace) for event in (first, next(events))]
    assert seen == [("ADDED", "c"), ("DELETED", "a")]


def test_a_submitter_runs_a_job_and_sees_only_its_own_strays(hub, member, login):
    west = member("west")
    mine = login(hub, new_token(hub, {"default": "submitter"}).secret)
    [llm] = mine.apply(job())
    mine.wait(llm, condition="Running", timeout=30)
    assert mine.tree(llm).name == "llm"
    [stray] = west.full_report()[-1].children
    stray.id.workload_uid, stray.object.namespace = "unknown", "other"
    west.send(report=gateway_pb2.Report(children=[stray]))
    assert [item.namespace for item in until(hub.client.strays)] == ["other"]
    assert mine.strays() == []
    mine.delete(llm)
    until(lambda: not west.running)


def test_a_patch_moves_nothing_to_another_namespace(hub, login):
    mine = login(hub, new_token(hub, {"team": "submitter"}).secret)
    [made] = mine.apply(config_map(namespace="team"))
    with pytest.raises(InvalidError, match="can't change an object's kind, namespace"):
        mine.patch(made, patch={"metadata": {"namespace": "other"}})


def test_no_answer_has_a_secrets_value(hub, login):
    mine = login(hub, new_token(hub, {"team": "admin"}).secret, namespace="team")
    applied = {"kubectl.kubernetes.io/last-applied-configuration": orjson.dumps(secret()).decode()}
    given = with_metadata(secret(), annotations=applied)
    answers = [*mine.apply(given, dry_run=True), *mine.apply(given), *mine.list("secret")]
    answers += [mine.get("secret/login"), next(mine.watch("secret")).resource]
    answers += [mine.patch("secret/login", patch={"stringData": {"password": "hunter3"}})]
    for answer in answers:
        assert answer.to_dict()["data"] == {"password": "<hidden>"}
        assert "hunter" not in str(answer.to_dict())


def test_revoking_ends_the_open_watches_of_that_token_alone(hub, client, login):
    client.apply(config_map())
    doomed, spared = (new_token(hub, {"default": "viewer"}) for _ in range(2))
    ending, lasting = (login(hub, token.secret).watch("cm") for token in (doomed, spared))
    assert next(ending).type == next(lasting).type == "ADDED"
    client.revoke_token(doomed.name)
    client.revoke_token(doomed.name)
    with pytest.raises(AuthError, match=f"{doomed.name} was revoked at"):
        next(ending)
    client.apply(config_map(value="2"))
    assert next(lasting).type == "MODIFIED"


@pytest.mark.long
def test_a_watch_ends_when_its_token_expires(hub, client, login):
    client.apply(config_map())
    events = login(hub, new_token(hub, {"default": "viewer"}, ttl=4).secret).watch("cm")
    assert next(events).type == "ADDED"
    with pytest.raises(AuthError, match="expired at"):
        next(events)


@pytest.mark.long
def test_revoking_ends_a_watch_that_nobody_reads(hub, client):
    for batch in range(4):
        client.apply([config_map(f"big-{batch}-{n}", "x" * 500_000) for n in range(20)])
    token, request = new_token(hub, {"default": "viewer"}), api_pb2.WatchRequest(kind="cm")
    call = ApiServiceStub(hub.channel).Watch(request, metadata=bearer(token.secret), timeout=60)
    next(call)
    client.revoke_token(token.name)
    late = []
    with pytest.raises(Exception, match="was revoked"):
        late.extend(call)
    assert len(late) < 79


def test_a_name_is_free_again_once_its_token_is_dead(hub, client, login):
    old = new_token(hub, {"team": "viewer"})
    with pytest.raises(ConflictError, match="is taken"):
        client.create_token(old.name, {"team": "admin"})
    client.revoke_token(old.name)
    new = client.create_token(old.name, {"team": "admin"}, ttl=0)
    me = login(hub, new.secret).whoami()
    assert (me.name, me.roles, me.expires_at) == (f"token:{old.name}", {"team": "admin"}, None)
    with pytest.raises(AuthError, match="not valid"):
        login(hub, old.secret).whoami()


def test_an_admin_of_a_namespace_hands_on_no_more_than_it_has(hub, login):
    own = new_token(hub, {"lab": "admin"}, ttl=3600)
    new_token(hub, {"lab": "viewer", "other": "viewer"})
    lead = login(hub, own.secret)
    for ttl in (0, 7200):
        with pytest.raises(ForbiddenError, match="outlasts"):
            lead.create_token("lab-student", {"lab": "submitter"}, ttl=ttl)
    made = lead.create_token("lab-student", {"lab": "submitter"})
    assert (made.expires_at, made.created_by) == (own.expires_at, f"token:{own.name}")
    assert names(lead.tokens()) == ["lab-student", own.name]


def test_a_faulty_token_is_refused_with_the_cause(client):
    before, viewer = client.tokens(), {"team": "viewer"}
    for name, roles, options, words in [
        ("", viewer, {}, "name: must not be empty"),
        ("a.b/c", viewer, {}, "name: 'a.b/c' may have only"),
        ("a", {}, {}, "roles: a token has a role in"),
        ("a", {"team": "Admin"}, {}, "'Admin' is not viewer, submitter or admin"),
        ("a", {"": "admin"}, {}, "namespace: must not be empty"),
        ("a", {"team-*": "admin"}, {}, "namespace: 'team-*' may have only"),
        ("a", viewer, {"service_account": "argo"}, "'argo' is not NAMESPACE/NAME"),
        ("a", viewer, {"ttl": -1}, "ttl must be a whole number"),
    ]:
        with pytest.raises(InvalidError, match=re.escape(words)):
            client.create_token(name, roles, **options)
    assert client.tokens() == before


def test_a_token_file_is_read_anew_for_each_call(hub, tmp_path):
    path = tmp_path / "token"
    replace(hub.config, token="", token_file=path).save(tmp_path / "config.yaml")
    with Client(tmp_path / "config.yaml") as client:
        for token in (new_token(hub, {"team": "viewer"}) for _ in range(2)):
            path.write_text(f"{token.secret}\n")
            assert client.whoami().name == f"token:{token.name}"


@pytest.mark.long
def test_replicas_agree_on_tokens_at_once(hubs, login):
    first, second = hubs.start(2)
    first.client.apply(config_map())
    for _ in range(15):
        token = new_token(first, {"default": "viewer"})
        client = login(second, token.secret)
        events = client.watch("configmap")
        next(events)
        first.client.revoke_token(token.name)
        for call in (client.whoami, events.__next__):
            with pytest.raises(AuthError, match="revoked"):
                call()


@pytest.mark.long
def test_a_restore_leaves_the_tokens_that_the_store_has_as_they_are(hubs, login, tmp_path):
    hub, file = hubs.add().start(), tmp_path / "backup"
    kept, revoked = (new_token(hub, {"team": "viewer"}) for _ in range(2))
    hub.client.backup(file)
    hub.client.revoke_token(revoked.name)
    restore = ["restore", file, "--force", *hubs.restore_flags()]
    hub.kill()
    assert hyperfed(*restore).returncode == 0
    with pytest.raises(AuthError, match="revoked"):
        login(hub.start(), revoked.secret).whoami()
    assert login(hub, kept.secret).whoami().roles == {"team": "viewer"}
