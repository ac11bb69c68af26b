"""A leader that hears late, or joins late, must end up knowing what a prompt one does."""

import random

import pytest

from hyperfed.pods import Taint
from hyperfed.v1 import gateway_pb2 as pb
from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.model.clusters import ClusterSpec
from hyperfed_hub.model.reports import Node, Report
from hyperfed_services.gateway.report_cache import Backlog, ReportCache
from hyperfed_services.wire import agent_messages
from tests.services.agents import GPU, node


def hear(member, parts):
    report = Report()
    for part in parts:
        agent_messages.add_part(report, part)
    member.apply(report)


def known(member):
    usage = {name: used for name, used in member.usage.items() if used}
    return member.nodes, usage, member.children, member.fixtures, member.info


def some_report(chance, nodes):
    name, amount = chance.choice("abc"), chance.randrange(1, 9)
    id_, ref = {"workload_uid": name}, {"kind": "Queue", "name": name}
    choices = [
        {"nodes": [node(name, amount)]},
        {"removed_nodes": [name]},
        {"children": [{"id": id_, "presence": "PRESENCE_PRESENT", "revision": amount}]},
        {"removed_children": [id_]},
        {"fixtures": [{"object": ref, "obstacle": str(amount)}]},
        {"removed_fixtures": [ref]},
        {"member": {"trouble": chance.choice(["", "down"])}},
        {"full": True, "member": {}, "nodes": [node(name)]},
        *[{"usage": [{"name": name, "used": {GPU: amount}}]}] * (3 * (name in nodes)),
    ]
    return pb.Report(**chance.choice(choices))


@pytest.mark.parametrize("seed", range(20))
def test_folded_reports_tell_the_same_story(seed):
    chance, cache = random.Random(seed), ReportCache()
    prompt, slow, backlog = ClusterInfo(ClusterSpec("a")), ClusterInfo(ClusterSpec("a")), Backlog()
    cache.backlogs.append(backlog)
    for step in range(300):
        report = some_report(chance, prompt.nodes) if step else pb.Report(full=True)
        cache.add([report])
        hear(prompt, [report])
        if chance.random() < 0.2:
            fresh = ClusterInfo(ClusterSpec("a"))
            hear(slow, cache.drain(backlog))
            hear(fresh, cache.drain(Backlog()))
            assert known(slow) == known(fresh) == known(prompt)


def test_what_comes_and_goes_unheard_is_not_kept():
    cache, backlog = ReportCache(), Backlog()
    cache.backlogs.append(backlog)
    cache.add([pb.Report(full=True)])
    assert list(cache.drain(backlog)) == [pb.Report(full=True)]
    for number in range(100):
        cache.add([pb.Report(children=[{"id": {"attempt": number}}])])
        cache.add([pb.Report(removed_children=[{"attempt": number}])])
    assert list(cache.drain(backlog)) == []


def test_a_leader_hears_what_dry_runs_have_shown_and_what_no_longer_holds():
    cache, backlog = ReportCache(), Backlog()
    cache.backlogs.append(backlog)
    refused, other = ({"shape": shape, "refusal": "no"} for shape in ("a/1", "a/2"))
    cache.add([pb.Report(full=True, admissions=[refused, other])])
    assert list(cache.drain(backlog)) == [pb.Report(full=True, admissions=[refused, other])]
    cache.add([pb.Report(removed_admissions=["a/2"])])
    assert list(cache.drain(backlog)) == [pb.Report(removed_admissions=["a/2"])]
    assert list(cache.drain(Backlog())) == [pb.Report(full=True, admissions=[refused])]


def test_a_large_cluster_is_replayed_in_parts():
    cache = ReportCache()
    cache.add([pb.Report(full=True, nodes=[node(f"{n:0>63}") for n in range(10_000)])])
    *first, last = parts = list(cache.drain(Backlog()))
    assert first
    assert all(part.more and part.full for part in first)
    assert last.full
    assert not last.more
    assert sum(len(part.nodes) for part in parts) == 10_000


def test_a_leader_that_wants_only_children_is_spared_the_nodes():
    cache, backlog = ReportCache(), Backlog(only_children=True)
    cache.backlogs.append(backlog)
    child = {"id": {"attempt": 1}}
    cache.add([pb.Report(full=True, nodes=[node("a")], children=[child])])
    assert list(cache.drain(backlog)) == [pb.Report(full=True, children=[child])]
    cache.add([pb.Report(nodes=[node("b")], usage=[{"name": "a", "used": {GPU: 1}}])])
    assert list(cache.drain(backlog)) == []


def test_nodes_are_read_whole_and_share_what_is_equal():
    odd, report = node("odd", 4), Report()
    odd.labels["empty"], odd.unschedulable, odd.ready = "", True, False
    odd.taints.add(key="spot", value="yes", effect="NoSchedule")
    usage = [{"name": name, "used": {GPU: 2000, "cpu": 0}} for name in "ab"]
    child = {"presence": "PRESENCE_PRESENT", "usage": usage}
    parts = {"nodes": [node("a"), node("b"), odd], "usage": usage, "children": [child]}
    agent_messages.add_part(report, pb.Report(**parts))
    taints = (Taint("spot", "yes", "NoSchedule"),)
    assert report.nodes["odd"] == Node(
        "odd", dict(odd.allocatable), dict(odd.labels), taints, ready=False, unschedulable=True
    )
    assert report.nodes["a"].ready
    assert report.nodes["a"].allocatable is report.nodes["b"].allocatable
    [child] = report.children.values()
    assert child.usage == report.usage == {name: {GPU: 2000, "cpu": 0} for name in "ab"}
    assert child.usage["a"] is report.usage["b"]
