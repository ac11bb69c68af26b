"""What the agent reads of training runtimes, and of the pods that Trainer makes."""

import copy

from hyperfed import marks
from hyperfed.manifests import check
from hyperfed_agent.core.cluster import content
from hyperfed_agent.core.cluster.operator_objects import read_runtime
from hyperfed_agent.core.cluster.readers import read_pod
from hyperfed_agent.core.model import Owner, Ref
from hyperfed_hub.assignments.manifests import dependency_manifest
from tests.sdk.manifests.trainjobs import runtime, step

KIND = Ref("trainer.kubeflow.org/v1alpha1", "ClusterTrainingRuntime")


def stored(obj):
    return obj | {"metadata": obj["metadata"] | {"uid": "1"}}


def test_only_the_members_own_runtimes_are_reported_and_only_if_they_can_be_used():
    assert '"torch":{}' in read_runtime("west", KIND, stored(runtime())).content
    assert read_runtime("west", KIND, stored(dependency_manifest(runtime(), "west"))) is None
    large = runtime(step(nodeSelector={"key": "x" * 70_000}))
    broken = runtime(step(containers=[1]))
    for obj, obstacle in ((large, "is over the limit of 64 KiB"), (broken, "is malformed")):
        info = read_runtime("west", KIND, stored(obj))
        assert (info.obstacle, info.content) == (obstacle, "")


def test_a_members_runtime_matches_the_hubs_despite_its_defaults():
    given = runtime(step(gpus=8))
    wanted, live = check(given)[0], copy.deepcopy(given)
    live["spec"]["template"]["spec"]["replicatedJobs"][0] |= {"replicas": 1, "groupName": "default"}
    assert not content.differs(KIND.at("", "torch"), wanted, live)
    del live["spec"]["mlPolicy"]["torch"]
    assert content.differs(KIND.at("", "torch"), wanted, live)


def test_a_pod_that_could_get_no_label_is_known_by_its_volume():
    labels = {"jobset.sigs.k8s.io/replicatedjob-name": "node"}
    pod = {
        "metadata": {"name": "p", "namespace": "ns", "uid": "1", "labels": labels},
        "spec": {"containers": [], "volumes": [{"name": f"{marks.OWNER_VOLUME}abc"}]},
    }
    read = read_pod(pod)
    assert (read.owner, read.task) == (Owner.labelled("ns", "abc"), "node")
