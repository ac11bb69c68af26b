"""A job's `volumeClaim` outlasts its attempts, and goes with the workload."""

import pytest

from hyperfed.kinds.podsets import Ref
from hyperfed_hub.assignments.manifests import child_claims
from hyperfed_hub.lifecycle.restoring import restored_placement
from hyperfed_hub.model.reports import ChildReport, Presence
from hyperfed_services.store import format as fmt
from tests.hub import builders as b
from tests.hub.kinds import KindWorld, jobset

SPEC = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
VOLUMES = {"volumes": [{"mountPath": "/checkpoints", "volumeClaim": SPEC}]}


def claims(world):
    return {
        ref.name: cluster
        for cluster, member in world.members.items()
        for ref in member.fixtures
        if ref.kind == "PersistentVolumeClaim"
    }


def mounted(world):
    volumes = {c: job["spec"]["volumes"][0] for c, job in world.manifests().items()}
    return {volume["volumeClaimName"]: cluster for cluster, volume in volumes.items()}


def suspended_while_others_fill(world, job, cluster):
    world.apply(b.annotated(job, suspend="true"))
    world.occupy(cluster, 8)
    world.apply(b.annotated(job, suspend="false"))


def test_the_member_gets_the_claim_apart_from_the_job():
    world = KindWorld(b.job(**VOLUMES), a=1)
    [claim] = child_claims(world.uids["job"], world.placement().children["job"])
    volume = {"mountPath": "/checkpoints", "volumeClaimName": claim["metadata"]["name"]}
    assert (claim["spec"], world.manifest()["spec"]["volumes"]) == (SPEC, [volume])


@pytest.mark.parametrize(
    "job", [b.job(**VOLUMES), b.gang(template=VOLUMES), b.auto(2, template=VOLUMES)]
)
def test_later_attempts_wait_for_the_cluster_that_has_their_claim(job):
    world = KindWorld(job, a=1, b=1)
    before = claims(world)
    world.join("c", 4)
    suspended_while_others_fill(world, job, "a")
    world.restart()
    world.wait(3600)
    assert (world.running(), claims(world)) == ({}, before)
    assert "its volumeClaim is in" in world.reasons()["c"][0]
    world.occupy("a", 0)
    assert (world.phase(), mounted(world), claims(world)) == ("Running", before, before)


def test_a_job_that_never_got_a_node_may_still_move():
    world = KindWorld(a=1, b=1)
    world.members["a"].binds = False
    world.apply(b.job(**VOLUMES))
    world.wait(601)
    assert world.running() == {"b": 1}
    world.delete("job")
    assert claims(world) == {}


@pytest.mark.parametrize("how", ["deleted", "evicted", "removed"])
def test_it_goes_elsewhere_with_a_warning_once_its_claim_is_out_of_reach(how):
    world = KindWorld(b.job(**VOLUMES), a=1, b=1)
    suspended_while_others_fill(world, b.job(**VOLUMES), "a")
    if how == "deleted":
        del world.members["a"].fixtures[Ref("PersistentVolumeClaim", "default", *claims(world))]
        world.settle()
    elif how == "evicted":
        world.configure("a", evicted=True)
    else:
        world.delete("a")
    assert world.running() == {"b": 1}
    assert any(event.startswith("ClaimLost") and how in event for event in world.events())


def test_an_edit_that_drops_the_volume_frees_the_job():
    world = KindWorld(b.job(**VOLUMES), a=1, b=1)
    suspended_while_others_fill(world, b.job(**VOLUMES), "a")
    world.apply(b.job())
    assert world.running() == {"b": 1}


def test_the_claim_stays_after_the_end_and_goes_with_the_workload_even_if_its_cluster_is_away():
    world = KindWorld(b.job(**VOLUMES), a=1)
    world.finish(phase="Failed")
    world.disconnect("a")
    world.delete("job")
    world.restart()
    world.wait(86400)
    assert len(claims(world)) == 1
    world.reconnect("a")
    assert (claims(world), world.stored) == ({}, {})


def test_the_ttl_takes_the_claim_too():
    world = KindWorld(b.job(ttlSecondsAfterFinished=60, **VOLUMES), a=1)
    world.finish()
    world.wait(59)
    assert len(claims(world)) == 1
    world.wait(1)
    assert (claims(world), world.placement().tombstones) == ({}, ())


@pytest.mark.parametrize("age", [59, 60], ids=["before the TTL", "with its tombstone"])
def test_after_a_restore_no_ttl_takes_a_claim_that_a_later_attempt_may_have_used(age):
    job = b.gang(template=VOLUMES | {"ttlSecondsAfterFinished": 60})
    world = KindWorld(job, a=4)
    uid, before, backups = world.uids["job"], dict(world.members["a"].fixtures), []
    world.finish(child=min(world.placement().children))
    backups.append(world.placement())
    world.on_change = lambda _, __, record: backups.append(record)
    world.wait(age)
    ordered = [r for r in backups if any(not stone.attempt for stone in r.tombstones)]
    assert bool(ordered) == (age == 60)
    restored = restored_placement(world.state.workloads[uid], (ordered or backups)[0])
    world.stored[uid], world.records[uid] = fmt.encode_placement(restored), restored
    world.members["a"].fixtures = dict(before)
    world.restart()
    world.wait(7200)
    assert world.members["a"].fixtures == before
    world.delete("job")
    assert claims(world) == {}


def test_no_ttl_takes_the_claim_of_a_child_that_was_running_in_the_backup():
    world = KindWorld(b.job(**VOLUMES, ttlSecondsAfterFinished=60), a=1)
    uid, before = world.uids["job"], dict(world.members["a"].fixtures)
    restored = restored_placement(world.state.workloads[uid], world.placement())
    [(member, id_)] = world.attempts()
    world.stored[uid], world.records[uid] = fmt.encode_placement(restored), restored
    # The attempt failed and was removed. A later one wrote to the claim, and was suspended.
    del member.jobs[id_]
    member.journal[id_] = ChildReport(id_, Presence.GONE, phase="Failed")
    world.restart()
    world.settle()
    world.wait(7200)
    assert (world.phase(), member.fixtures) == ("Failed", before)
    world.delete("job")
    assert claims(world) == {}


def test_a_new_workload_of_the_same_name_gets_a_new_claim():
    world = KindWorld(b.job(**VOLUMES), a=1)
    before = claims(world)
    world.delete("job")
    world.apply(b.job(**VOLUMES))
    assert mounted(world) == claims(world) != before


def test_an_older_agent_gets_the_job_as_it_was_written_and_an_event_says_so():
    world = KindWorld(a=1)
    world.serve("a", features=frozenset())
    world.apply(b.job(**VOLUMES))
    assert world.manifest()["spec"]["volumes"] == VOLUMES["volumes"]
    assert any("too old to keep a volumeClaim" in event for event in world.events())


def jobset_with_claim(**policy):
    job = jobset()
    pod = job["spec"]["replicatedJobs"][1]["template"]["spec"]["template"]["spec"]
    pod["containers"][0]["volumeMounts"] = [{"name": "data", "mountPath": "/data"}]
    template = {"metadata": {"name": "data", "labels": {"team": "a"}}, "spec": SPEC}
    job["spec"]["volumeClaimPolicies"] = [{"templates": [template], **policy}]
    return job


def test_a_jobsets_claim_is_kept_in_the_same_way():
    job = jobset_with_claim()
    world = KindWorld(job, a=1, b=1)
    [claim] = child_claims(world.uids["job"], world.placement().children["job"])
    name, spec = claim["metadata"]["name"], world.manifest()["spec"]
    pods = [item["template"]["spec"]["template"]["spec"] for item in spec["replicatedJobs"]]
    volume = {"name": "data", "persistentVolumeClaim": {"claimName": name}}
    assert [pod.get("volumes") for pod in pods] == [None, [volume]]
    assert (claim["metadata"]["labels"]["team"], "volumeClaimPolicies" in spec) == ("a", False)
    suspended_while_others_fill(world, job, "a")
    assert (world.running(), claims(world)) == ({}, {name: "a"})


def test_a_claim_that_jobset_retains_is_left_to_it_and_returned_to():
    job = jobset_with_claim(retentionPolicy={"whenDeleted": "Retain"})
    world = KindWorld(job, a=1, b=1)
    world.members["a"].fixtures[Ref("PersistentVolumeClaim", "default", "data-job")] = ""
    assert child_claims(world.uids["job"], world.placement().children["job"]) == []
    assert world.manifest()["spec"]["volumeClaimPolicies"] == job["spec"]["volumeClaimPolicies"]
    suspended_while_others_fill(world, job, "a")
    assert "its volumeClaim is in a" in world.reasons()["b"][0]
