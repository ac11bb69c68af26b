"""Tests what a Kubeflow gang must do under any gang scheduler. Its pods stay on one node."""

from hyperfed_sandbox.standin.node.kubelet import RUN_SECONDS
from tests.e2e.builders import GPU, tenant_pod, tfjob
from tests.e2e.member import revision
from tests.support import until

_GROUPS = {
    "volcano": ("scheduling.volcano.sh", "scheduling.k8s.io/group-name"),
    "scheduler-plugins": ("scheduling.x-k8s.io", "scheduling.x-k8s.io/pod-group"),
    "scheduler-plugins-legacy": ("scheduling.sigs.k8s.io", "pod-group.scheduling.sigs.k8s.io"),
}


def pod_groups(member, scheduler):
    version = "v1beta1" if scheduler == "volcano" else "v1alpha1"
    _, listing = member.request("GET", f"/apis/{_GROUPS[scheduler][0]}/{version}/podgroups")
    return {item["metadata"]["name"]: item["spec"] for item in listing["items"]}


def succeed(fed, member, job):
    """Ends its workers, and gives the member's copy of it."""
    fed.running(job)
    ended = {"metadata": {"annotations": {RUN_SECONDS: "0"}}}
    for index in (2, 1, 0):
        member.patch("Pod", f"{job.name}-worker-{index}", ended)
    fed.reaches(job, "Completed")
    return member.get("TFJob", job.name)


class KubeflowGangs:
    def test_it_holds_nothing_until_a_third_gpu_is_free(self, fed, scheduler):
        member = fed[fed.gangs[scheduler]]
        node, idle = f"{member.name}-0", fed.free(member.name)
        member.create(tenant_pod("stays", node, 5))
        member.create(tenant_pod("leaves", node, 1))
        until(lambda: fed.free(member.name) == idle - 6)

        job = fed.apply(tfjob("tf", node))
        fed.waiting(job, GPU)
        assert (member.list("TFJob"), fed.pods_ever()) == ([], set())
        assert "tf" not in pod_groups(member, scheduler)
        assert fed.free(member.name) == idle - 6

        member.delete("Pod", "leaves", now=True)
        assert fed.running(job) == {"tf": member.name}
        group = pod_groups(member, scheduler)["tf"]
        assert (group["minMember"], group["minResources"][GPU]) == (4, "3")
        for pod in member.pods("tf"):
            marks = pod["metadata"]["labels"] | pod["metadata"]["annotations"]
            assert marks[_GROUPS[scheduler][1]] == "tf"
            assert pod["spec"]["schedulerName"].startswith(scheduler.removesuffix("-legacy"))

        assert succeed(fed, member, job)["status"]["conditions"][-1]["type"] == "Succeeded"
        until(lambda: not fed.pods_running("tf"))
        until(lambda: fed.free(member.name) == idle - 5)
        assert len(fed.pods_ever("tf")) == 4

    def test_two_that_do_not_fit_together_run_in_turn(self, fed, scheduler):
        member = fed[fed.gangs[scheduler]]
        first, second = fed.hub.apply(*(tfjob(name, f"{member.name}-0", 2) for name in "ab"))
        fed.running(first)
        fed.waiting(second, GPU)
        assert not fed.pods_ever("b")

        succeed(fed, member, first)
        succeed(fed, member, second)
        pods = member.history["Pod"].all()
        order = [pod["metadata"]["name"][0] for pod in sorted(pods, key=revision)]
        assert order == ["a"] * 4 + ["b"] * 4
