"""Jobs that depend on an operator's object in the member: TrainJobs, and RayJobs that select."""

from dataclasses import replace

import pytest

from hyperfed import marks, registry
from hyperfed.kinds.podsets import Ref
from hyperfed.kinds.ray.adapter import RAYCLUSTER_CRD
from hyperfed.kinds.trainjob import patches
from hyperfed.kinds.trainjob.runtimes import TRAINJOB_CRD, summary_of
from hyperfed.pods import REQUIRED
from hyperfed_hub.dryrun.plan import preview
from hyperfed_hub.policy.catalog import ref_of
from tests.hub import devices
from tests.hub.builders import annotated, manifest, node, override, queue, with_metadata
from tests.hub.kinds import UNDER_PLUGINS, KindWorld, used_gpus
from tests.hub.placement.test_ties import CLAIM, MOUNT, claim
from tests.hub.racks import TOPOLOGY, racks, report
from tests.sdk.manifests.trainjobs import mpi_runtime, runtime, staged_runtime, step, trainjob

_RAY = Ref("RayCluster", "default", "shared")
_VOLCANO = {"schedulerName": "volcano"}


class OperatorWorld(KindWorld):
    """Its clusters have Trainer v2.3 and KubeRay, and take the hub's runtimes."""

    def join(self, name, nodes, labels=None, **spec):
        self.contents = getattr(self, "contents", {}) | {name: {}}
        super().join(name, nodes, labels, **spec)
        self.have(name, {TRAINJOB_CRD: "3", RAYCLUSTER_CRD: "{}"})

    def serve(self, cluster, *schedulers, **fields):
        super().serve(cluster, *schedulers, **fields)
        member = self.members[cluster]
        kinds = {f"{k.api_version}/{k.name}" for k in registry.OPTIONAL_DEPENDENCIES.values()}
        member.info, member.sent = replace(member.info, dependency_kinds=frozenset(kinds)), None
        self.settle()

    def have(self, cluster, contents):
        member = self.members[cluster]
        self.contents[cluster] |= contents
        member.fixtures |= dict.fromkeys(contents, "")
        member.sent = None
        self.settle()

    def own(self, cluster, obj):
        self.have(cluster, {ref_of(self.checked(obj)): summary_of(obj)})

    def exchange(self, name):
        member = self.members[name]
        member.obey(self.orders(name))
        if news := member.online and member.report():
            news.contents = {r: t for r, t in self.contents[name].items() if t and news.full}
            self.state.report(name, news)
        return bool(news)

    def pod_patch(self, job="node"):
        return patches.by_job(self.manifest()["spec"])[job]["spec"]["template"]


def test_one_trainjob_has_the_size_of_the_runtime_in_each_cluster():
    world = OperatorWorld(a=2, b=4)
    world.own("a", runtime(step(gpus=8), nodes=2))
    world.own("b", runtime(step(gpus=4), nodes=3))
    world.apply(trainjob())
    assert (world.running(), used_gpus(world)) == ({"a": 2}, 16)
    world.configure("a", draining=True)
    assert (world.running(), used_gpus(world)) == ({"b": 3}, 12)


def test_the_record_alone_keeps_its_size_through_an_edit_and_a_restart():
    world = OperatorWorld(a=4)
    world.own("a", runtime(step(gpus=8), nodes=2))
    world.apply(trainjob())
    world.own("a", runtime(step(gpus=8), nodes=4))
    world.apply(with_metadata(trainjob(), labels={"team": "x"}))
    world.restart()
    world.wait(3600)
    assert (world.runs(), world.running(), used_gpus(world)) == ([("job", 1)], {"a": 2}, 16)
    assert world.manifest()["metadata"]["annotations"][marks.POD_SETS] == "node=2"


def test_it_goes_where_its_queue_can_pay_for_it():
    world = OperatorWorld(queue(gpus=8), a=2, b=8)
    world.own("a", runtime(step(gpus=8), nodes=2))
    world.own("b", runtime(step(gpus=8)))
    world.apply(trainjob(), trainjob("next"))
    assert world.running() == {"b": 1}
    assert world.why("next")["message"].startswith("needs 8 more nvidia.com/gpu")
    world.finish()
    assert world.running("next") == {"b": 1}


def test_quota_goes_by_the_runtime_and_not_by_what_the_job_seems_to_ask():
    world = OperatorWorld(queue(gpus=8), mpi_runtime(False), a=1)
    world.apply(trainjob(nodes=4, gpus=8))
    assert (world.running(), used_gpus(world)) == ({"a": 5}, 8)


def test_a_runtime_names_the_queue():
    own = runtime(step(gpus=8))
    own["spec"]["template"]["metadata"] = {"annotations": {"scheduling.volcano.sh/queue-name": "q"}}
    world = OperatorWorld(queue("q"), own, a=1)
    world.apply(trainjob())
    assert used_gpus(world, "q") == 8


@pytest.mark.parametrize("where", ["hub", "member"])
def test_a_missing_runtime_is_named_with_those_that_exist_and_its_coming_wakes_the_job(where):
    world = OperatorWorld(runtime(name="jax"), a=1)
    world.own("a", runtime(name="mpi"))
    world.apply(trainjob())
    [(message, never)] = world.reasons().values()
    assert "has no ClusterTrainingRuntime torch (it has mpi; the hub has jax)" in message
    assert never
    assert "no cluster has a ClusterTrainingRuntime torch" in world.why()["message"]
    world.apply(runtime()) if where == "hub" else world.own("a", runtime())
    assert world.running() == {"a": 1}


def test_the_hubs_runtime_travels_with_what_it_refers_to():
    volumes = [{"name": "site", "configMap": {"name": "site"}}]
    world = OperatorWorld(
        runtime(step(volumes=volumes)), manifest(registry.CONFIG_MAP, "site"), a=1
    )
    world.apply(trainjob())
    [order] = world.orders("a")
    travelling = {ref.kind for ref in world.state.catalog.travelling(order.references)}
    assert travelling == {"ConfigMap", "ClusterTrainingRuntime"}


def test_an_agent_that_reports_no_runtimes_gets_no_trainjob():
    world = OperatorWorld(runtime(), a=1)
    world.have("a", {TRAINJOB_CRD: ""})
    world.apply(trainjob())
    assert "its agent is too old for TrainJobs" in world.reasons()["a"][0]


@pytest.mark.parametrize("count", ["two", -1, 10**9])
def test_a_faulty_runtime_rules_out_only_its_own_cluster(count):
    world = OperatorWorld(a=1, b=2)
    world.have("a", {Ref("ClusterTrainingRuntime", "", "torch"): summary_of(runtime(nodes=count))})
    world.own("b", runtime())
    world.apply(trainjob())
    assert world.running() == {"b": 1}


def test_the_gang_is_the_pods_that_start_together():
    world = OperatorWorld(staged_runtime(_VOLCANO), a=1)
    world.apply(trainjob(nodes=4))
    [group] = world.companions()
    assert group["spec"]["minMember"] == 4
    assert "scheduling.k8s.io/group-name" in world.pod_patch()["metadata"]["annotations"]
    first = world.pod_patch("model-initializer")
    assert "scheduling.k8s.io/group-name" not in first["metadata"]["annotations"]
    assert not [event for event in world.events() if event.startswith("Adapted")]


def test_without_a_scheduler_in_its_runtime_it_runs_and_says_that_it_is_no_gang():
    world = OperatorWorld(runtime(), a=1)
    world.apply(trainjob(nodes=2))
    assert (world.running(), world.companions()) == ({"a": 2}, [])
    assert any("scheduled one by one" in event for event in world.events())


def test_the_hubs_runtime_stays_away_from_a_cluster_without_its_scheduler():
    world = OperatorWorld(runtime(step(**_VOLCANO)), a=1)
    world.serve("a", UNDER_PLUGINS)
    world.apply(trainjob())
    assert world.reasons()["a"] == ("has no scheduler volcano, which torch names", True)


def test_a_pod_group_policy_needs_its_scheduler_and_waits_for_no_later_pod():
    world = OperatorWorld(staged_runtime(_VOLCANO, podGroupPolicy={"volcano": {}}), a=1)
    world.serve("a", UNDER_PLUGINS)
    world.apply(trainjob(nodes=4))
    assert "has no Volcano, which the podGroupPolicy of torch needs" in world.reasons()["a"][0]
    world.join("b", 1)
    assert [group["spec"]["minMember"] for group in world.companions()] == [1]


def test_a_gpu_type_reaches_the_pods_or_rules_the_cluster_out():
    typed = [node(labels={"hyperfed.io/gpu-type": "H100"})]
    world = OperatorWorld(runtime(step(gpus=8)), a=typed)
    world.have("a", {TRAINJOB_CRD: "0"})
    world.apply(annotated(trainjob(), gpu_types="H100"))
    assert "v2.0, which can't" in world.reasons()["a"][0]
    world.have("a", {TRAINJOB_CRD: "1"})
    assert "H100" in str(world.pod_patch()["spec"]["affinity"]["nodeAffinity"][REQUIRED])


def test_the_topology_of_a_pod_group_policy_holds_its_pods_to_one_rack():
    policy = {"volcano": {"networkTopology": {"mode": "hard", "highestTierAllowed": 1}}}
    world = OperatorWorld(runtime(step(gpus=8, **_VOLCANO), podGroupPolicy=policy), a=racks(2, 3))
    report(world, "a", topology=TOPOLOGY)
    world.apply(trainjob("wide", nodes=4), trainjob(nodes=3))
    assert (world.running("wide"), world.running()) == ({}, {"a": 3})
    assert "r1" in str(world.pod_patch()["spec"]["affinity"]["nodeAffinity"][REQUIRED])
    assert world.companions()[0]["spec"]["networkTopology"] == policy["volcano"]["networkTopology"]


def test_a_runtime_that_grows_before_the_pods_exist_is_paid_for_anew():
    world = OperatorWorld(queue(gpus=8), runtime(step(gpus=8)), a=4)
    world.members["a"].binds = False
    world.apply(trainjob())
    world.apply(runtime(step(gpus=8, serviceAccountName="other")))
    assert world.runs() == [("job", 1)]
    world.apply(runtime(step(gpus=8), nodes=4))
    assert (world.attempts(), used_gpus(world)) == ([], 0)


def test_pods_that_no_service_could_select_keep_the_job_from_the_cluster():
    spec = {"selector": {"jobset.sigs.k8s.io/jobset-name": "job"}, "ports": [{"port": 80}]}
    world = OperatorWorld(runtime(), manifest(registry.SERVICE, "web", spec=spec), a=1)
    world.have("a", {TRAINJOB_CRD: "0"})
    world.apply(trainjob())
    assert "v2.0, which can't label pods for a Service" in world.reasons()["a"][0]
    world.delete("web")
    assert world.running() == {"a": 1}


def with_claim_policy(when_deleted):
    own, retention = runtime(step(gpus=8)), {"whenDeleted": when_deleted}
    template = {"metadata": {"name": "data"}, "spec": claim()["spec"]}
    policy = {"templates": [template], "retentionPolicy": retention}
    own["spec"]["template"]["spec"]["volumeClaimPolicies"] = [policy]
    return own


def test_it_returns_to_the_claim_that_its_runtime_retains():
    world = OperatorWorld(with_claim_policy("Retain"), a=1, b=2)
    world.members["a"].fixtures[CLAIM._replace(name="data-job")] = ""
    world.apply(trainjob())
    world.configure("a", draining=True)
    assert world.running() == {}
    world.configure("a")
    assert world.running() == {"a": 1}


def test_it_says_that_a_claim_which_its_runtime_deletes_goes_with_each_attempt():
    world = OperatorWorld(with_claim_policy("Delete"), trainjob(), a=1)
    assert any("the claim data is deleted with each attempt" in event for event in world.events())


def test_jobs_whose_runtime_mounts_the_hubs_claim_are_never_sent_to_two_clusters():
    world, ordered = OperatorWorld(runtime(step(gpus=8, **MOUNT)), claim(), a=1, b=1), set()
    jobs = trainjob("x"), trainjob("y")
    planned = preview(world.scheduler, list(map(world.checked, jobs)), world.now)
    assert [[child.cluster for child, _ in one.children] for one in planned] == [["a"], []]
    world.on_change = lambda _, __, new: ordered.update(c.cluster for c in new.children.values())
    world.apply(*jobs)
    assert (ordered, world.running("x")) == ({"a"}, {"a": 1})


def test_a_job_whose_runtime_mounts_the_hubs_claim_is_woken_once_the_copy_is_deleted():
    world = OperatorWorld(runtime(step(gpus=8, **MOUNT)), claim(), a=1, b=2)
    world.members["a"].fixtures[CLAIM] = ""
    world.apply(trainjob("first"))
    world.delete("first")
    world.apply(trainjob(nodes=2))
    assert world.running() == {}
    del world.members["a"].fixtures[CLAIM]
    world.settle()
    assert world.running() == {"b": 2}


def test_the_devices_that_its_runtime_claims_are_fitted_by_type_and_paid_for():
    wanted, world = devices.template(devices.choice(4)), devices.DeviceWorld()
    for name, product in (("a", devices.A100), ("b", devices.H100)):
        member = world.add(name, devices.gpus(8, product)).members[name]
        kinds = member.info.kinds | {f"{registry.TRAINJOB.api_version}/TrainJob"}
        own = runtime(step(resourceClaims=devices.pod_with(wanted)["resourceClaims"]))
        found = {TRAINJOB_CRD: "3", ref_of(world.checked(own)): summary_of(own)}
        member.info, member.sent = replace(member.info, kinds=kinds), None
        member.fixtures |= dict.fromkeys(found, "")
        member.contents = member.contents | found
    world.apply(wanted, annotated(trainjob(nodes=2), gpu_types="H100"))
    assert (world.hosts(), world.charge()) == ({"b-0": 2}, 8)
    [order] = world.orders("b")
    assert [ref.name for ref in world.state.catalog.travelling(order.references)] == ["gpus"]


def test_an_override_changes_the_trainers_image():
    mirror = [{"component": "Registry", "operator": "replace", "value": "mirror.example"}]
    world = OperatorWorld(runtime(), override(imageOverrider=mirror), a=1)
    world.apply(trainjob(trainer={"image": "train:1"}))
    assert world.manifest()["spec"]["trainer"]["image"] == "mirror.example/train:1"


@pytest.mark.parametrize(("mode", "pods"), [("K8sJobMode", 1), ("HTTPMode", 0)])
def test_a_ray_job_waits_for_its_ray_cluster_and_pays_only_for_its_submitter(mode, pods):
    world = OperatorWorld(a=1, b=2)
    world.have("a", {_RAY._replace(name="other"): "{}"})
    spec = {"clusterSelector": {"ray.io/cluster": "shared"}, "submissionMode": mode}
    world.apply(manifest(registry.RAYJOB, "job", spec=spec))
    assert "has no RayCluster shared in namespace default, only other" in world.reasons()["a"][0]
    world.have("b", {_RAY: "{}"})
    assert list(world.manifests()) == ["b"]
    assert world.state.quota.used.get("default", {}).get("cpu", 0) == 500 * pods
    world.finish()
    assert world.phase() == "Completed"
