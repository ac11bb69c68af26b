"""The agent keeps an order's NetworkPolicy, and tells the hub its pods' addresses."""

import orjson
import pytest

from hyperfed_agent.core.requests import Reply
from hyperfed_agent.core.resources import NETWORK_POLICY
from hyperfed_agent.paths import path_of
from tests.agent.objects import CHECK, CREATE, KEEP, Work, marked

REF = NETWORK_POLICY.at("default", "j-peers")


def spec(*addresses):
    return {"ingress": [{"from": [{"ipBlock": {"cidr": f"{ip}/32"}} for ip in addresses]}]}


def order(work, intent, *addresses, ref=REF):
    notes = work.manifest["metadata"]["annotations"]
    own = {key: notes[key] for key in notes if key.endswith(("uid", "child", "attempt"))}
    policy = marked(ref, own) | {"spec": spec(*addresses)}
    return work.order(intent, network_policy=orjson.dumps(policy), wants_addresses=True)


def writes(bench):
    requests = bench.sent("create", "replace", "delete")
    return [request.verb for request in requests if request.ref.type == NETWORK_POLICY]


def test_it_follows_the_orders_and_goes_when_the_job_ends(bench):
    work = Work()
    bench.orders(order(work, CHECK))
    assert writes(bench) == []
    bench.orders(order(work, CREATE))
    [owner] = bench.objects[REF]["metadata"]["ownerReferences"]
    assert owner["uid"] == bench.objects[work.ref]["metadata"]["uid"]
    bench.orders(order(work, KEEP, "10.0.0.7"))
    assert bench.objects[REF]["spec"] == spec("10.0.0.7")
    bench.restart()
    bench.orders(order(work, KEEP, "10.0.0.7"), full=True)
    bench.orders(work.order(KEEP))
    assert writes(bench) == ["create", "replace"]
    bench.phase(work, "Completed")
    assert REF not in bench.objects
    assert path_of(REF).endswith("/namespaces/default/networkpolicies/j-peers")


def test_a_refusal_is_reported_and_tried_again(bench):
    work = Work()
    bench.faults["create", "NetworkPolicy"] = Reply(403, message="no rights")
    bench.orders(order(work, CREATE))
    assert bench.hub.child(work).message.endswith("their NetworkPolicy failed: no rights")
    bench.faults.clear()
    bench.advance(1)
    assert (REF in bench.objects, bench.hub.child(work).reason) == (True, "")


@pytest.mark.parametrize("ref", [REF, NETWORK_POLICY.at("other", "j-peers")])
def test_none_is_written_over_a_members_own_or_in_another_namespace(bench, ref):
    work = Work()
    bench.put(marked(REF, {}) | {"metadata": {"name": REF.name, "namespace": REF.namespace}})
    bench.orders(order(work, CREATE, ref=ref))
    assert (writes(bench), bench.hub.child(work).reason) == ([], "NetworkPolicyFailed")


def test_the_addresses_of_live_pods_are_reported_on_request(bench):
    work = Work()
    bench.orders(work.order(CREATE))
    both = {"podIP": "10.0.0.1", "podIPs": [{"ip": "10.0.0.1"}, {"ip": "fd00::1"}]}
    bench.pod(work, 0, status=both)
    bench.pod(work, 1, "Failed", status={"podIP": "10.0.0.2"})
    assert not bench.hub.child(work).HasField("addresses")
    bench.orders(order(work, KEEP))
    assert bench.hub.child(work).addresses.ips == ["10.0.0.1", "fd00::1"]
