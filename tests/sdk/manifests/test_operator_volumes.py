"""A container may mount a volume that its operator adds, and only such a one."""

import pytest

from hyperfed.errors import InvalidError
from hyperfed.kinds.workload import read_workload
from hyperfed.manifests import check
from tests.sdk.manifests import kinds


def mounting(volume, path="/mnt", field="volumeMounts"):
    template = kinds.pod()
    where = "mountPath" if field == "volumeMounts" else "devicePath"
    template["spec"]["containers"][0][field] = [{"name": volume, where: path}]
    return template


def mpijob(version, role, volume):
    roles = {"Launcher": kinds.replicas(1), "Worker": kinds.replicas(2)}
    roles[role]["template"] = mounting(volume)
    return kinds.mpijob(roles, version)


def ray_head(volume, path="/mnt", **spec):
    cluster = kinds.ray_cluster()
    cluster["spec"] |= {"headGroupSpec": {"template": mounting(volume, path)}, **spec}
    return cluster


@pytest.mark.parametrize(
    "job",
    [
        mpijob("v2beta1", "Launcher", "ssh-auth"),
        mpijob("v2beta1", "Launcher", "mpi-job-config"),
        mpijob("v2beta1", "Worker", "ssh-auth"),
        mpijob("v1", "Launcher", "mpi-job-kubectl"),
        mpijob("v1", "Worker", "mpi-job-config"),
        kinds.ray_cluster(template=mounting("shared-mem")),
        ray_head("ray-logs", enableInTreeAutoscaling=True),
        ray_head("ray-token", authOptions={"mode": "token", "enableK8sTokenAuth": True}),
        kinds.leader_worker_set(
            workerTemplate=mounting("disk", field="volumeDevices"),
            volumeClaimTemplates=[{"metadata": {"name": "disk"}}],
        ),
    ],
)
def test_it_is_accepted_and_left_out_of_the_pods_that_members_try(job):
    [group] = read_workload(check(job)[0]).groups.values()
    containers = [c for sample in group.template.samples for c in sample.pod["spec"]["containers"]]
    assert containers
    assert not any(c.get("volumeMounts") or c.get("volumeDevices") for c in containers)


@pytest.mark.parametrize(
    "job",
    [
        mpijob("v2beta1", "Worker", "mpi-job-config"),
        mpijob("v1", "Launcher", "ssh-auth"),
        ray_head("ray-logs"),
        ray_head("shared-mem", "/dev/shm"),
    ],
)
def test_one_that_the_operator_leaves_out_of_that_pod_is_refused(job):
    with pytest.raises(InvalidError, match="there is no volume"):
        check(job)
