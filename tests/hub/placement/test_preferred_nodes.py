"""A preferred node affinity ranks clusters and nodes before the tightest fit does."""

import pytest

from hyperfed.pods import HOSTNAME, MOST_PREFERENCES, PREFERRED, preferences
from hyperfed_hub.dryrun.plan import preview
from hyperfed_hub.placement.ranking import FEW
from tests.hub import builders as b
from tests.hub.world import World

H100, A100, T4 = (b.node(labels={"gpu": name}) for name in ("h100", "a100", "t4"))


def preferring(**weights):
    terms = [
        {
            "weight": weight,
            "preference": {
                "matchExpressions": [{"key": "gpu", "operator": "In", "values": [name]}]
            },
        }
        for name, weight in weights.items()
    ]
    return {"affinity": {"nodeAffinity": {PREFERRED: terms}}}


def gang(pod, children=1, pods=1, **fields):
    task = b.task(replicas=pods, gpus=8, pod=pod)
    return b.hyperjob(b.group(task, replicas=children, **fields), name="job")


def hosts(world):
    pods = (member.jobs[id_].pods for member, id_ in world.attempts())
    return sorted(host for own in pods for names in own.values() for host in names)


@pytest.mark.parametrize("others", [0, FEW + 1])
def test_preferred_nodes_beat_a_tighter_cluster_and_weights_order_them(others):
    world = World(east=[H100] * 3, west=[A100] * 2, **{f"c{n}": [T4] for n in range(others + 1)})
    chosen = []
    for number in range(6):
        world.apply(b.job(f"j{number}", pod=preferring(a100=10, h100=100)))
        chosen += world.running(f"j{number}")
    assert chosen == ["east"] * 3 + ["west"] * 2 + ["c0"]


def test_within_a_cluster_they_beat_a_fuller_node():
    world = World(a=[A100, H100])
    world.occupy("a", 4, 1)
    world.apply(b.job(gpus=4, pod=preferring(h100=1)))
    assert hosts(world) == ["a-1"]


@pytest.mark.parametrize("others", [0, FEW + 1])
def test_each_child_goes_where_preferred_nodes_are_left(others):
    more = {f"c{n}": [T4] * 4 for n in range(others)}
    world = World(a=[H100] * 2 + [A100] * 2, b=[H100] * 2 + [A100] * 3, **more)
    world.apply(gang(preferring(h100=50), children=4))
    assert hosts(world) == ["a-0", "a-1", "b-0", "b-1"]


def test_children_stay_together_where_that_costs_no_preference():
    world = World(gang(preferring(h100=50), children=3), a=[H100] + [A100] * 2, b=[H100] * 5)
    assert world.running() == {"b": 3}


def test_a_split_fills_preferred_clusters_before_larger_ones():
    job = gang(preferring(h100=50), pods=6, splitPolicy={"mode": "auto"})
    assert World(job, a=[A100] * 5, b=[H100] * 3, c=[H100] * 3).running() == {"b": 3, "c": 3}


def test_a_preference_never_keeps_a_job_waiting():
    wants = b.task(name="wants", replicas=1, gpus=8, pod=preferring(h100=100, a100=100))
    needs = [
        b.task(name=name, replicas=4, gpus=2, pod={"nodeSelector": {"gpu": name}})
        for name in ("h100", "a100")
    ]
    assert World(b.vcjob(wants, *needs, name="job"), a=[T4, H100, A100]).running() == {"a": 9}


def test_the_hint_outweighs_preferred_nodes_that_are_reserved_for_another_job():
    world = World(a=[H100, A100])
    world.members["a"].binds = False
    world.apply(*(b.job(name, pod=preferring(h100=100)) for name in ("first", "job")))
    spec = world.manifests()["a"]["spec"]["tasks"][0]["template"]["spec"]
    scores = {
        name: sum(weight for weight, term in preferences(spec) if term.matches(name, node.labels))
        for name, node in world.members["a"].nodes.items()
    }
    assert scores["a-1"] > scores["a-0"]


def test_a_host_can_be_preferred_by_name():
    term = {"matchExpressions": [{"key": HOSTNAME, "operator": "In", "values": ["a-2"]}]}
    pod = {"affinity": {"nodeAffinity": {PREFERRED: [{"weight": 1, "preference": term}]}}}
    assert hosts(World(b.job(pod=pod), a=4)) == ["a-2"]


def test_a_plan_says_if_there_are_more_terms_than_the_hub_weighs():
    world = World(a=1)
    job = b.job(pod=preferring(**{f"g{n}": 1 for n in range(MOST_PREFERENCES + 1)}))
    [plan] = preview(world.scheduler, [world.checked(job)], world.now)
    assert plan.unmodelled == ["preferred node affinity beyond its 32 heaviest terms"]
