"""Tests `same-cluster-as`, and the volume claims that users apply to the hub."""

import itertools
import random
from dataclasses import replace

import pytest

from hyperfed import features, registry
from hyperfed.allowance import Allowance
from hyperfed.kinds.podsets import Ref
from hyperfed_hub.assignments.manifests import Intent
from hyperfed_hub.dryrun.plan import preview
from hyperfed_hub.model.reports import Report
from hyperfed_services.maintenance.restore_plan import restored_records
from hyperfed_services.store import format as fmt
from hyperfed_services.store.format import Stored
from tests.hub import builders as b
from tests.hub import kinds
from tests.hub.world import FakeMember, World

CLAIM = Ref("PersistentVolumeClaim", "default", "data")
MOUNT = {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]}
FAILOVER = {"on_cluster_loss": "Failover", "cluster_loss_timeout": "1m"}


class Member(FakeMember):
    """It also creates the claim for an order that needs it."""

    def obey(self, own_orders):
        for order in own_orders:
            if order.intent is Intent.CREATE and CLAIM in order.references:
                self.fixtures[CLAIM] = ""
        super().obey(own_orders)


class Fleet(World):
    def join(self, name, nodes, labels=None, **spec):
        super().join(name, nodes, labels, **spec)
        member = self.members[name] = Member(name, self.members[name].nodes.values())
        served = frozenset({"v1/PersistentVolumeClaim"})
        member.info = replace(member.info, features=features.ALL, dependency_kinds=served)
        member.sent = None

    def holders(self):
        return [name for name, member in self.members.items() if CLAIM in member.fixtures]

    def planned(self, *objects):
        found = preview(self.scheduler, list(map(self.checked, objects)), self.now)
        return {one.workload.name: [child.cluster for child, _ in one.children] for one in found}


def claim(**spec):
    spec = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}} | spec
    return b.manifest(registry.VOLUME_CLAIM, "data", spec=spec)


def user(name="job", pods=1, **options):
    return b.annotated(b.job(name, pods, pod=MOUNT), **options)


def beside(target, name, pods=1, gpus=8, **options):
    return b.annotated(b.job(name, pods, gpus), same_cluster_as=f"vcjob/{target}", **options)


def test_a_follower_waits_for_its_target_by_name():
    world = Fleet(beside("store", "job"), a=1, b=3)
    missing = "waits for vcjob/store, which doesn't exist in namespace default"
    assert world.why()["message"] == missing
    world.apply(b.job("store", pods=9))
    assert world.why()["message"] == "waits for vcjob/store, which has no cluster yet"
    world.apply(b.job("store", pods=2))
    assert (world.running("store"), world.running()) == ({"b": 2}, {"b": 1})


def test_a_follower_waits_for_room_beside_its_target():
    world = Fleet(b.job("store"), a=1, b=3)
    world.apply(beside("store", "job"))
    assert world.reasons()["b"] == ("it must run with vcjob/store, which is in a", True)
    world.finish("store")
    assert world.running() == {"a": 1}


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("closed", [False, True], ids=["chain", "cycle"])
def test_chains_and_cycles_go_where_all_fit_in_any_order(order, closed):
    first = beside("z", "x", gpus=0) if closed else b.job("x", gpus=0)
    jobs = [[first, beside("x", "y", gpus=1), beside("y", "z", pods=2)][n] for n in order]
    world = Fleet(cpu=[b.node(0)], small=1, tight=2, large=3)
    assert world.planned(*jobs) == {name: ["large"] for name in "xyz"}
    world.apply(*jobs)
    assert [list(world.running(name)) for name in "xyz"] == [["large"]] * 3


def test_a_target_says_what_its_follower_lacks():
    world = Fleet(b.job("store", gpus=0), beside("store", "job"), cpu=[b.node(0)])
    assert "can't take a workload that must run with it" in world.reasons("store")["cpu"][0]
    assert (
        "all of it goes to one cluster, since it runs with vcjob/job" in world.why("store")["hints"]
    )
    world.delete("job")
    assert world.running("store") == {"cpu": 1}


@pytest.mark.parametrize("own", [FAILOVER, {}], ids=["fails over", "waits"])
def test_a_follower_goes_after_its_target_in_a_failover(own):
    world = Fleet(b.annotated(b.job("store"), **FAILOVER), beside("store", "job", **own), a=2, b=3)
    world.disconnect("a")
    for _ in range(9):
        world.wait(10)
    assert world.running("store")["b"] == 1
    assert ("b" in world.running()) == bool(own)
    world.reconnect("a")
    assert (world.running("store"), world.running()) == ({"b": 1}, {"b": 1})


def test_a_follower_does_not_fail_over_without_its_target():
    world = Fleet(b.job("store"), beside("store", "job", **FAILOVER), a=2, b=3)
    world.disconnect("a")
    world.wait(1)
    world.wait(600)
    assert world.runs() == [("job", 1)]


def test_a_running_follower_outlasts_its_target_and_a_restart_and_draws_the_next():
    world = Fleet(b.job("store", pods=2), beside("store", "job"), a=1, b=3, c=2)
    world.restart()
    world.delete("store")
    world.apply(b.job("store"))
    assert (world.running("store"), world.running(), world.runs()) == (
        {"b": 1},
        {"b": 1},
        [("job", 1)],
    )


def test_a_tied_job_is_not_split():
    job = b.annotated(b.auto(3), same_cluster_as="vcjob/store")
    world = Fleet(b.job("store", gpus=0), job, a=2, b=2)
    assert world.why("store")["never"]


def test_jobs_that_come_together_share_one_copy_of_a_claim():
    world, jobs = Fleet(a=1, b=1), [user("x"), user("y")]
    assert world.planned(claim(), *jobs) == {"x": ["a"], "y": []}
    world.apply(claim(), *jobs)
    assert (world.running("x"), world.running("y"), world.holders()) == ({"a": 1}, {}, ["a"])
    assert world.reasons("y")["b"][0].startswith(
        "its PersistentVolumeClaim data is in a; delete it"
    )
    world.finish("x")
    assert world.running("y") == {"a": 1}


def test_a_claim_outlasts_its_jobs_and_is_awaited_after_a_restart():
    world = Fleet(claim(), user("first"), a=1, b=2)
    world.delete("first")
    world.disconnect("a")
    world.restart()
    world.apply(user())
    assert (world.running(), world.holders()) == ({}, ["a"])
    world.reconnect("a")
    assert world.running() == {"a": 1}


def test_deleting_a_claim_reaches_a_cluster_that_was_away():
    world = Fleet(claim(), user(), a=1)
    world.delete("job")
    world.disconnect("a")
    world.delete("data")
    world.restart()
    world.settle()
    assert world.holders() == ["a"]
    world.reconnect("a")
    assert (world.holders(), world.records) == ([], {})


def test_an_emptied_hub_deletes_nothing_and_finds_the_data_again():
    world = Fleet(a=1, b=2)
    world.members["b"].fixtures[CLAIM] = ""
    world.settle()
    world.state.report("b", Report(fixtures={CLAIM: ""}, contents={CLAIM: '{"copyOf":"former"}'}))
    world.apply(claim(), user())
    assert (world.running(), world.holders()) == ({"b": 1}, ["b"])
    world.delete("job")
    world.members["b"].online = False
    world.delete("data")
    assert [order.id.child for order in world.orders("b")] == ["claim/data/former"]


def test_deleting_a_claim_reaches_a_copy_that_was_made_anew_after_the_backup():
    world = Fleet(claim(), user(), a=1)
    world.delete("job")
    world.state.report("a", Report(fixtures={CLAIM: ""}, contents={CLAIM: '{"copyOf":"later"}'}))
    world.settle()
    world.members["a"].online = False
    world.delete("data")
    assert [order.id.child for order in world.orders("a")] == ["claim/data/later"]


def test_a_claim_that_comes_back_under_its_uid_keeps_no_tombstone():
    """The bridge brings it back so after `delete --force`."""
    world = Fleet(claim(), user(), a=1)
    world.delete("job")
    world.disconnect("a")
    held, _ = world.objects[CLAIM]
    world.delete("data")
    world.state.put_object(held)
    world.reconnect("a")
    assert world.orders("a") == []


@pytest.mark.parametrize("how", ["deleted there", "evicted"])
def test_a_claim_that_is_out_of_reach_frees_its_jobs(how):
    world = Fleet(claim(), user("first"), a=1, b=2)
    world.delete("first")
    world.apply(user(pods=2))
    assert not world.running()
    if how == "evicted":
        world.configure("a", evicted=True)
    else:
        del world.members["a"].fixtures[CLAIM]
    world.settle()
    assert world.running() == {"b": 2}


def test_jobs_that_never_start_move_on_together_with_their_claim():
    world = Fleet(a=2, b=3)
    world.members["a"].binds = False
    world.apply(claim(), user("x"), user("y"))
    for _ in range(3):
        world.wait(600)
    assert (world.running("x"), world.running("y")) == ({"b": 1}, {"b": 1})
    world.delete("data")
    assert world.holders() == []


@pytest.mark.parametrize("seen", [True, False], ids=["seen to run", "lost before any report"])
def test_a_job_does_not_fail_over_without_its_data(seen):
    world = Fleet(a=1, b=2)
    world.members["a"].speaks = seen
    world.apply(claim(), user(**FAILOVER))
    world.disconnect("a")
    world.wait(1)
    world.wait(600)
    world.delete("job")
    world.apply(user("next"))
    assert world.holders() == ["a"]


def test_a_job_with_a_claim_is_neither_split_nor_copied():
    gang = b.auto(3)
    gang["spec"]["replicatedJobs"][0]["templateSpec"]["tasks"][0]["template"]["spec"] |= MOUNT
    world = Fleet(claim(), gang, a=2, b=2)
    assert "since it uses the PersistentVolumeClaim data" in world.why()["hints"][0]
    copies = b.policy(replicaScheduling={"replicaSchedulingType": "Duplicated"})
    world.delete("job")
    world.apply(copies, user("plain"))
    assert world.running("plain") == {"a": 1}
    told = "Adapted: is neither split nor copied, since it uses the PersistentVolumeClaim data"
    assert world.events("plain").count(told) == 1


@pytest.mark.parametrize(
    ("info", "spec", "why"),
    [
        ({"features": frozenset()}, {}, "its agent is too old"),
        ({"dependency_kinds": frozenset()}, {}, "it doesn't serve v1/PersistentVolumeClaim"),
        ({}, {"volumeName": "theirs"}, "spec.volumeName needs the privilege named-volumes"),
    ],
)
def test_a_cluster_that_cannot_take_a_claim_says_why(info, spec, why):
    world = Fleet(a=1)
    member = world.members["a"]
    member.info, member.sent = replace(member.info, **info), None
    world.apply(claim(**spec), user())
    assert world.reasons()["a"][0].startswith(f"can't take the PersistentVolumeClaim data: {why}")


def test_an_owner_can_allow_a_claim_to_name_its_volume():
    world = Fleet(claim(volumeName="datasets"), user(), a=1)
    member, allowance = world.members["a"], Allowance(privileges=("named-volumes",))
    member.info, member.sent = replace(member.info, allowance=allowance), None
    world.settle()
    assert world.running() == {"a": 1}


def test_a_compute_domain_stands_in_for_its_template():
    spec = {"channel": {"resourceClaimTemplate": {"name": "channel"}}}
    pod = {"resourceClaims": [{"name": "nvlink", "resourceClaimTemplateName": "channel"}]}
    world = Fleet(b.job(pod=pod), a=1, b=2)
    member, served = world.members["b"], frozenset({"resource.nvidia.com/v1beta1/ComputeDomain"})
    member.info, member.sent = replace(member.info, dependency_kinds=served), None
    world.apply(b.manifest(registry.COMPUTE_DOMAIN, "domain", spec=spec))
    assert world.running() == {"b": 1}
    [order] = world.orders("b")
    assert [ref.name for ref in world.state.catalog.travelling(order.references)] == ["domain"]


def test_a_ray_job_is_planned_beside_the_ray_cluster_that_it_selects():
    job = kinds.ray_job("job", clusterSelector={"ray.io/cluster": "ray"})
    cluster = b.annotated(kinds.ray_cluster("ray"), cluster_names="b")
    world = Fleet(a=1, b=2)
    for member in world.state.members.values():
        member.fixtures = None
    assert world.planned(job, cluster) == {"job": ["b"], "ray": ["b"]}


def random_job(chance, name):
    job = b.job(name, chance.randint(1, 2), pod=MOUNT if chance.random() < 0.4 else None)
    target = chance.choice("wxyz---")
    options = {"same_cluster_as": f"vcjob/{target}"} if target not in (name, "-") else {}
    return b.annotated(job, **options, **chance.choice([{}, FAILOVER]))


def random_step(chance, world):
    name, cluster = chance.choice("wxyz"), chance.choice("abc")
    exists, step = any(ref.name == name for ref in world.objects), chance.randrange(8)
    if step < 3 and not exists:
        world.apply(random_job(chance, name))
    elif step == 2:
        world.delete(name)
    elif step == 3 and world.members[cluster].online:
        world.disconnect(cluster)
    elif step in (3, 4):
        world.reconnect(cluster)
    elif step == 5:
        world.restart()
    elif step == 6:
        world.configure(cluster, **chance.choice([{}, {"unschedulable": True, "draining": True}]))
    world.wait(chance.choice([1, 100]))


@pytest.mark.parametrize("seed", range(10))
def test_ties_hold_in_random_histories(seed):
    chance, world = random.Random(seed), Fleet(claim(), a=3, b=4, c=5)
    holders = []
    for _ in range(40):
        random_step(chance, world)
        holders = holders or world.holders()
        assert world.holders() == holders
    for cluster in "abc":
        world.reconnect(cluster)
    for workload in world.state.workloads.values():
        target = world.state.catalog.ties.target_of(workload)
        if target and (here := world.running(workload.name)):
            assert here.keys() >= world.running(target.name).keys()
    world.delete("data")
    assert not world.holders()


def test_a_restored_hub_still_knows_where_a_claim_is():
    world = Fleet(claim(), user("first"), a=1, b=2)
    world.delete("first")
    [(uid, record)] = world.stored.items()
    held = Stored(world.objects[CLAIM][0], 0)
    backup = {
        fmt.object_key(held.kind, held.name): held.encoded(),
        fmt.key(fmt.PLACEMENTS, uid): record,
    }
    world.stored[uid] = restored_records(backup)[fmt.key(fmt.PLACEMENTS, uid)]
    world.disconnect("a")
    world.restart()
    world.apply(user())
    assert (world.running(), world.orders("a")) == ({}, [])


def test_a_job_hears_once_that_its_cluster_takes_no_late_service():
    world = Fleet(b.job(), b.job("other"), a=2)
    spec = {"selector": {"volcano.sh/job-name": "job"}, "ports": [{"port": 80}]}
    world.apply(b.manifest(registry.SERVICE, "web", spec=spec))
    world.restart()
    world.settle()
    [event] = [event for event in world.events() if event.startswith("ServiceRefused")]
    assert "a can't take the Service web: it doesn't serve v1/Service" in event
    assert not any("Service" in event for event in world.events("other"))
    assert world.running() == {"a": 1}
