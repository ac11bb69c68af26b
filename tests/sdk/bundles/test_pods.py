"""Tests what a workdir adds to the pods of each kind, and which manifests can't have one."""

import copy

import pytest

from hyperfed import registry
from hyperfed.bundles.delivery import FOLDER, NAME
from hyperfed.kinds.workload import read_workload
from hyperfed.manifests import check
from hyperfed.pods import pod_requests
from tests.hub import kinds
from tests.sdk.manifests import builders as b
from tests.services.bundles.archives import using

DIGEST = "sha256:" + "a" * 64


def template_of(obj):
    [group] = read_workload(check(using(obj, DIGEST))[0]).groups.values()
    return group.template


def job(main=None, **pod):
    return b.vcjob(b.task(pod={"containers": [b.container(**main or {})]} | pod))


def pod_of(obj):
    [spec] = template_of(obj).receiving_workdir().job.pod_specs()
    return spec


@pytest.mark.parametrize(
    "build",
    [
        *(b.vcjob, b.hyperjob, kinds.tfjob, kinds.pytorchjob, kinds.mpijob, kinds.batch_job),
        *(kinds.jobset, kinds.ray_cluster, kinds.ray_job),
        *(kinds.leader_worker_set, kinds.pod_clique_set),
    ],
)
def test_every_pod_gets_one_init_container_and_keeps_its_fit(build):
    template = template_of(build())
    before, result = copy.deepcopy(template.manifest), template.receiving_workdir()
    assert template.manifest == before
    assert result.pod_sets() == template.pod_sets()
    specs = [spec for _, _, spec in result.job.pod_templates()]
    assert len(specs) == len(template.samples) > 0
    for spec in (*specs, *(sample.pod["spec"] for sample in template.samples)):
        assert [each["name"] for each in spec["initContainers"]] == [NAME]
    assert {each["workingDir"] for spec in specs for each in spec["containers"]} == {FOLDER}


def test_the_init_container_is_first_and_takes_after_the_main_one():
    amounts = {"cpu": "2", "memory": "1Gi"}
    resources = {"requests": amounts, "limits": amounts | {b.GPU: "8"}}
    shared = {"securityContext": {"runAsNonRoot": True}, "imagePullPolicy": "Always", "image": "i"}
    obj = job(shared | {"resources": resources}, initContainers=[b.container(0, name="setup")])
    spec = pod_of(obj)
    first, setup = spec["initContainers"]
    assert first.items() >= (shared | {"name": NAME}).items()
    assert first["resources"] == {"requests": amounts, "limits": amounts}
    assert pod_requests(spec) == pod_requests(obj["spec"]["tasks"][0]["template"]["spec"])
    assert setup["workingDir"] == FOLDER


@pytest.mark.parametrize(
    ("own", "result", "warned"),
    [("./src/", f"{FOLDER}/src", False), (FOLDER, FOLDER, False), ("/app", "/app", True)],
)
def test_a_relative_working_dir_is_in_the_copy_and_an_absolute_one_stays(own, result, warned):
    obj = job({"workingDir": own})
    assert pod_of(obj)["containers"][0]["workingDir"] == result
    assert (f"the copy is in {FOLDER}" in str(check(using(obj, DIGEST))[1])) == warned


def test_jobs_with_other_bundles_share_their_dry_runs():
    template = template_of(job())
    assert template.samples == template.with_workdir("sha256:" + "b" * 64).samples


def mounting(path):
    mounts = {"volumeMounts": [{"name": "v", "mountPath": path}]}
    return job(mounts, volumes=[{"name": "v", "emptyDir": {}}])


def test_a_volume_may_be_mounted_inside_the_copy():
    assert len(pod_of(mounting(f"{FOLDER}/data"))["containers"][0]["volumeMounts"]) == 2


@pytest.mark.parametrize(
    ("obj", "words"),
    [
        (job({"workingDir": "a/../.."}), "leads out of the copy"),
        (job({"name": NAME}), f"the name {NAME} is needed"),
        (mounting("/hyperfed/"), "would hide the copy"),
        (b.manifest(registry.TRAINJOB, spec={"runtimeRef": {"name": "r"}}), "isn't for a TrainJob"),
        (
            b.manifest(
                registry.find_kind("rayjob"),
                spec={"entrypoint": "ls", "clusterSelector": {"ray.io/cluster": "c"}},
            ),
            "needs pod templates that the hub can edit",
        ),
    ],
)
def test_a_job_that_could_not_get_it_is_refused(obj, words):
    assert words in str(b.fault(using(obj, DIGEST)))
