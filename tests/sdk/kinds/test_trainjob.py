"""A TrainJob's pods are those that Trainer makes of it, and what the hub adds reaches them."""

import pytest
import yaml

from hyperfed import marks
from hyperfed.kinds.reading import parts_of
from hyperfed.kinds.template import Template
from hyperfed.kinds.trainjob import patches
from hyperfed.kinds.trainjob.resolving import obstacles, resolved
from hyperfed.kinds.trainjob.runtimes import Release, release_of, summary_of
from hyperfed.manifests import check
from hyperfed.pods import PREFERRED, pod_requests
from hyperfed.trees import build_tree
from hyperfed_sandbox.standin.trainer.admission import check_trainjob
from hyperfed_sandbox.standin.trainer.building import Builder
from tests.sdk.manifests.builders import GPU
from tests.sdk.manifests.trainjobs import (
    mpi_runtime,
    patching,
    runtime,
    staged_runtime,
    step,
    trainjob,
)
from tests.support import reference_files

_SIDECAR = [{"name": "node", "image": "a"}, {"name": "metrics", "image": "b"}]
_TOLERATIONS = [{"key": "spot", "operator": "Exists"}]


def template_of(job, own, release=Release.V2_3):
    return Template(resolved(check(job)[0], check(own)[0]["spec"], release))


def sizes(template):
    return {
        s.name: (s.pods, dict(s.shape.requests).get(GPU, 0) // 1000) for s in template.pod_sets()
    }


def built(manifest, own):
    """The pod templates that the stand-in for Trainer makes, which shares no code with the hub."""
    manifest = manifest | {"metadata": manifest["metadata"] | {"uid": "1"}}
    assert check_trainjob(None, manifest, own) == []
    *_, (_, jobset) = Builder(manifest, own).build()
    return {job["name"]: job["template"]["spec"] for job in jobset["spec"]["replicatedJobs"]}


@pytest.mark.parametrize(
    ("job", "own", "expected"),
    [
        (trainjob(), runtime(step(gpus=2), nodes=3), {"node": (3, 2)}),
        (trainjob(nodes=4, gpus=8), runtime(step(gpus=2), nodes=3), {"node": (4, 8)}),
        (trainjob(nodes=4, gpus=8), mpi_runtime(True), {"node": (3, 8), "launcher": (1, 8)}),
        (trainjob(nodes=1, gpus=8), mpi_runtime(True), {"node": (1, 8), "launcher": (1, 8)}),
        (trainjob(nodes=4, gpus=8), mpi_runtime(False), {"node": (4, 0), "launcher": (1, 8)}),
        (trainjob(nodes=2), staged_runtime(), {"model-initializer": (1, 0), "node": (2, 1)}),
    ],
)
def test_the_pod_sets_are_trainers(job, own, expected):
    template = template_of(job, own)
    assert sizes(template) == expected
    made = built(template.job.launched("job", "owner", [], {}), own)
    assert {s.name: (s.pods, dict(s.shape.requests)) for s in template.pod_sets()} == {
        name: (spec["parallelism"], pod_requests(spec["template"]["spec"]))
        for name, spec in made.items()
    }


@pytest.mark.parametrize(("release", "cpu"), [(Release.V2_2, None), (Release.V2_3, 1000)])
def test_resources_are_merged_only_since_the_latest_release(release, cpu):
    [pod_set] = template_of(trainjob(gpus=8), runtime(), release).pod_sets()
    assert dict(pod_set.shape.requests).get("cpu") == cpu


@pytest.mark.parametrize("release", Release)
@pytest.mark.parametrize("field", patches.FIELDS)
def test_any_form_of_patch_reaches_the_pods_in_the_field_of_the_release(field, release):
    own = runtime(step(containers=_SIDECAR, nodeSelector={"pool": "a"}))
    job = trainjob(**patching(field, nodeSelector={"zone": "z"}, tolerations=_TOLERATIONS))
    sent = template_of(job, own, release).job.launched("job", "me", [["n1"]], {"ATTEMPT": "2"})

    assert sent.keys() == {"apiVersion", "kind", "metadata", "spec"}
    assert sent["spec"].keys() & set(patches.FIELDS) == {patches.FIELDS[min(release, 2)]}
    pod = built(sent, own)["node"]["template"]
    assert pod["spec"]["nodeSelector"] == {"pool": "a", "zone": "z"}
    assert pod["spec"]["tolerations"] == _TOLERATIONS
    assert all({"name": "ATTEMPT", "value": "2"} in c["env"] for c in pod["spec"]["containers"])
    if release is Release.V2_0:
        assert pod["spec"]["volumes"] == [{"name": f"{marks.OWNER_VOLUME}me", "emptyDir": {}}]
    else:
        assert pod["metadata"]["labels"][marks.POD_OWNER] == "me"
        [hint] = pod["spec"]["affinity"]["nodeAffinity"][PREFERRED]
        assert hint["preference"]["matchExpressions"][0]["values"] == ["n1"]


@pytest.mark.parametrize(
    ("job", "release", "text"),
    [
        (trainjob(activeDeadlineSeconds=5), Release.V2_1, "has no activeDeadlineSeconds"),
        (trainjob(**patching("runtimePatches", affinity={})), Release.V2_0, "a pod's affinity"),
        (trainjob(trainer={"numProcPerNode": "gpu"}), Release.V2_2, "takes a number"),
        (trainjob(initializer={"model": {}}), Release.V2_3, "no job model-initializer, only node"),
        (
            trainjob(**patching("runtimePatches", containers=[{"name": "main"}])),
            Release.V2_3,
            "has no container main in the job node, only node",
        ),
    ],
)
def test_what_a_release_or_a_runtime_lacks_is_named(job, release, text):
    [found] = obstacles(check(job)[0], runtime()["spec"], release)
    assert text in found


def test_a_summary_has_no_command_and_no_value():
    container = {"name": "node", "command": ["secret"], "env": [{"name": "A", "value": "secret"}]}
    assert "secret" not in summary_of(runtime(step(containers=[container])))


def test_a_members_copy_tells_its_agent_its_parts():
    sent = template_of(trainjob(nodes=4), mpi_runtime(True)).job.launched("job", "me", [], {})
    assert [(part.name, part.pods) for part in parts_of(sent)] == [("node", 3), ("launcher", 1)]


def test_a_tree_without_the_runtime_says_so():
    tree = build_tree(check(trainjob(nodes=2))[0])
    assert (tree.totals.pods.now, tree.totals.unknown) == (2, True)
    assert "without the ClusterTrainingRuntime torch" in tree.note


@pytest.mark.parametrize(
    "path", reference_files("upstream/crds/extra/trainer.kubeflow.org_trainjobs.yaml")
)
def test_the_release_is_read_from_the_real_crd(path):
    assert release_of(yaml.load(path.read_bytes(), yaml.CSafeLoader)) is Release.V2_3
