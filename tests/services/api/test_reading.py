"""Tests list, plan, health and reflection, against a real hub."""

import orjson
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from hyperfed import InvalidError, NotFoundError
from hyperfed.v1 import api_pb2 as pb
from hyperfed_services.access.rules import RULES
from tests.services.objects import config_map, job, names
from tests.support import until

SERVICES = sorted({method.split("/")[1] for method in RULES})


@pytest.mark.parametrize("page_size", [0, 1, 2])
def test_lists_select(client, page_size):
    client.apply(
        config_map("a", labels={"team": "x"}),
        config_map("b", labels={"team": "y"}),
        config_map("c"),
        config_map("d", labels={"team": "x"}, namespace="other"),
    )

    def listed(selector, **options):
        return "".join(names(client.list("cm", selector=selector, page_size=page_size, **options)))

    selectors = ["", "team=x", "team!=x", "team in (x,y)", "!team", "team=z"]
    assert [listed(selector) for selector in selectors] == ["abc", "a", "bc", "ab", "c", ""]
    assert listed("team=x", all_namespaces=True) == "ad"
    assert listed("", namespace="other") == "d"


def test_paging_neither_skips_nor_repeats_while_objects_come_and_go(hub, client):
    client.apply(*map(config_map, "bcde"))
    first = hub.call("List", pb.ListRequest(kind="cm", page_size=2))
    client.delete("cm/c")
    client.apply(config_map("a"))
    rest = hub.call("List", pb.ListRequest(kind="cm", page_token=first.next_page_token))
    seen = [orjson.loads(obj)["metadata"]["name"] for obj in (*first.objects, *rest.objects)]
    assert (seen, rest.next_page_token) == (list("bcde"), "")
    assert rest.resource_version == first.resource_version


def test_large_objects_make_short_pages(hub, client):
    client.apply(*(config_map(name, "x" * 600_000) for name in "abcde"))
    assert len(hub.call("List", pb.ListRequest(kind="cm")).objects) <= 2
    assert names(client.list("cm")) == list("abcde")


def test_each_child_has_a_derived_policy(client):
    [llm] = client.apply(job(children=2, clusterNames=["west"]))
    assert names(client.list("pp")) == ["llm-trainer-0", "llm-trainer-1"]
    policy = client.get("pp/llm-trainer-1")
    assert policy.spec["placement"]["clusterAffinity"] == {"clusterNames": ["west"]}
    with pytest.raises(InvalidError, match="derived"):
        client.delete(policy)
    with pytest.raises(InvalidError, match="derived"):
        client.patch(policy, patch={"metadata": {"labels": {"a": "b"}}})
    client.delete(llm)
    with pytest.raises(NotFoundError):
        client.get(policy)


def test_a_plan_sees_the_live_fleet_and_takes_nothing(client, member):
    west, _ = member("west"), member("east", nodes=1)
    client.apply(job("busy", pods=2))
    until(lambda: west.running)
    for _ in range(2):
        fits, waits = client.plan(job("first"), job("second"))
        assert [(child.cluster, child.pods) for child in fits.children] == [("east", 1)]
        assert (fits.placed, waits.placed) == (True, False)
        assert {(r.cluster, r.never) for r in waits.reasons} == {("west", False), ("east", False)}
    assert names(client.list("hj")) == ["busy"]


def test_a_plan_of_a_running_job_shows_where_it_is(client, member):
    member("west")
    client.wait(*client.apply(job(pods=2)), condition="Running", timeout=30)
    [plan] = client.plan(job(pods=2))
    assert (plan.placed, [child.cluster for child in plan.children]) == (True, ["west"])


def test_health_and_reflection_need_no_token(hub):
    check = health_pb2_grpc.HealthStub(hub.channel).Check
    for service in ("", *SERVICES):
        answer = check(health_pb2.HealthCheckRequest(service=service))
        assert answer.status == answer.SERVING
    requests = [reflection_pb2.ServerReflectionRequest(list_services="")]
    requests += [reflection_pb2.ServerReflectionRequest(file_containing_symbol=s) for s in SERVICES]
    stub = reflection_pb2_grpc.ServerReflectionStub(hub.channel)
    listing, *files = stub.ServerReflectionInfo(iter(requests))
    assert set(SERVICES) <= {service.name for service in listing.list_services_response.service}
    assert [file.WhichOneof("message_response") for file in files] == [
        "file_descriptor_response"
    ] * len(SERVICES)
