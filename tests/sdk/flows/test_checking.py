"""Tests what is refused in a flow, alone and beside its templates."""

import time

import pytest
import yaml

from hyperfed import registry
from hyperfed.flows import Repeat, read_flow
from hyperfed.manifests import FlowStep, JobFlow, JobFlowSpec, Metadata, check, load
from tests.sdk.manifests.builders import (
    fault,
    faults,
    job_template,
    jobflow,
    load_faults,
    manifest,
    step,
    task,
    vcjob,
    warnings,
    with_metadata,
)
from tests.support import reference_files

TCP = {"tcpSocketList": [{"taskName": "worker", "port": 80}]}


def pod_patch(**pod):
    return {"spec": {"tasks": [{"template": {"spec": pod}}]}}


def probing(field, **probe):
    return [step("a"), step("b", "a", probe={field: [probe]})]


def chain(length):
    later = (
        step(
            f"s{i}", f"s{i - 1}", template="a", sameClusterAs="s0", patch={"spec": {"maxRetry": i}}
        )
        for i in range(1, length)
    )
    return [step("s0", template="a"), *later]


REFUSED = [
    ([step("a"), step("a")], "flows[1].name: 'a' is used twice"),
    ([step("train"), step("b", "trian")], "there is no step 'trian' (did you mean train?)"),
    ([step("a", "a")], "in a cycle: a -> a"),
    ([step("a", "c"), step("b", "a"), step("c", "b"), step("d")], "a -> c -> b -> a"),
    ([step("a", when="Failed")], "Failed needs dependsOn.targets"),
    ([step("a", when="Faild")], "did you mean Failed?"),
    ([step("a"), step("b", "a", when="Failed", probe=TCP)], "can't stand beside when: Failed"),
    ([step("a"), step("b", "a", when="Always", probe=TCP)], "can't stand beside when: Always"),
    ([step("a"), step("b", sameClusterAs="a")], "'a' doesn't run before 'b'"),
    ([step("a", sameClusterAs="x")], "there is no step 'x'"),
    ([step("a"), step("b", "a", sameClusterAs="a", clusterNames=["x"])], "beside sameClusterAs"),
    ([step("a", repeat=0)], "must be at least 1"),
    ([step("a", repeat="twice")], "must be a count, or a mapping"),
    ([step("a", repeat={"until": "Succeeded"})], "repeat.count: is required"),
    ([step("a", retries=1001)], "must be at most 1,000"),
    ([step("a", replicas=2, splitPolicy={"mode": "auto"})], "must be 1 when"),
    ([step("a" * 55)], "would have pod names longer than 63"),
    ([step("a", template="t" * 56)], "flows[0].template: makes the label"),
    ([{"name": "a", "targets": ["b"]}], "is a field of dependsOn; is this indented too little?"),
    (probing("httpGetList", host="example.com"), "host: is not a known field"),
    (probing("httpGetList", path="http://example.com/"), "goes only to the target's pods"),
    (probing("httpGetList", path="/a b"), "no space"),
    (probing("httpGetList", httpHeader={"name": "A", "value": "b\nc"}), "on one line"),
    (probing("tcpSocketList", port=0), "must be at least 1"),
    (probing("taskStatusList", phase="Ready"), "is not one of Pending, Running"),
    ([step("a", patch={"spec": {}, "jobSpec": {}})], "takes jobSpec or spec, not both"),
    ([step("a", patch={"tasks": []})], "is this indented too little?"),
    ([step("a", patch={"spec": {"tasks": [{"name": "x"}, {}]}})], "tasks[1]: needs its name"),
    ([step("a", patch=pod_patch(containers={"name": "x"}))], "must be a list"),
    ([step("a", patch=pod_patch(containers=[{"name": "x"}] * 2))], "'x' is used twice"),
    ([step("a", patch=pod_patch(volumes=[{"name": "x", "$patch": "no"}]))], "can only be delete"),
    ([step("a", patch=pod_patch(**{"$patch": "replace"}))], "only in an entry of a list"),
    (
        [step("a", patch=pod_patch(containers=[{"name": "main"}, {"image": "x"}]))],
        "the container 'main' is split over two list items (remove the dash before 'image')",
    ),
    (chain(1001), "1,001 steps are over the limit of 1,000"),
]


@pytest.mark.parametrize(("steps", "words"), REFUSED, ids=[words for _, words in REFUSED])
def test_refused(steps, words):
    assert words in fault(jobflow(*steps))


def test_one_fault_hides_no_other():
    steps = step("a", retries="x"), step("b", "x"), step("c", "c"), step("b")
    assert len(faults(jobflow(*steps))) == 4


def test_a_template_obeys_the_rules_of_a_job():
    assert "3 is more than the 2 pods" in fault(job_template(minAvailable=3))
    suspended = with_metadata(job_template(), annotations={"hyperfed.io/suspend": "true"})
    assert "suspend the flow" in fault(suspended)


def test_what_has_no_effect_gets_a_warning():
    [warning] = warnings(jobflow(step("a", probe=TCP)))
    assert "has no effect without targets" in warning
    selector = {"apiVersion": registry.JOBFLOW.api_version, "kind": "JobFlow"}
    spec = {"resourceSelectors": [selector], "placement": {}}
    [warning] = warnings(manifest(registry.PROPAGATION_POLICY, spec=spec))
    assert "by the label volcano.sh/createdByJobFlow" in warning


def test_cluster_names_as_an_annotation_are_checked():
    job = with_metadata(vcjob(), annotations={"hyperfed.io/cluster-names": "a,"})
    assert "a cluster's name must not be empty" in fault(job)


def test_steps_are_read_with_their_defaults_and_ordered():
    until = {"until": "Succeeded", "count": 4}
    flow = read_flow(check(jobflow(step("b", "a", "a", repeat=until), step("a", repeat=2)))[0])
    assert (flow.order, flow.dependents, flow.retain) == (("a", "b"), {"a": ("b",), "b": ()}, True)
    assert [s.repeat for s in flow.steps.values()] == [Repeat(4, until_success=True), Repeat(2)]


def test_a_flow_can_be_built_from_models():
    spec = JobFlowSpec(flows=[FlowStep(name="a", repeat=3)])
    [obj] = load([JobFlow(metadata=Metadata(name="demo"), spec=spec)]).objects
    assert read_flow(obj).steps["a"].repeat == Repeat(3)


def test_a_fault_of_the_patched_job_is_at_its_line_in_the_patch(tmp_path):
    mounts = [{"name": "nowhere", "mountPath": "/data"}]
    patch = pod_patch(containers=[{"name": "main", "volumeMounts": mounts}])
    text = yaml.safe_dump_all([jobflow(step("a", patch=patch)), job_template()], sort_keys=False)
    (tmp_path / "f.yaml").write_text(text)
    [problem] = load_faults(tmp_path / "f.yaml")
    assert "name: nowhere" in text.splitlines()[problem.line - 1]
    assert problem.path.startswith("spec.flows[0].patch.spec.tasks[0].template.spec.containers[0]")


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ([step("x" * 52, template="a")], "flows[0].name: the name of its job has 57 characters"),
        (
            [step("a", splitPolicy={"mode": "auto", "acceleratorType": "a.io/b"})],
            "flows[0].splitPolicy.acceleratorType: no task requests",
        ),
        (
            [step("a"), step("b", "a", probe={"tcpSocketList": [{"taskName": "work", "port": 1}]})],
            "taskName: no target has a task 'work' (did you mean worker?)",
        ),
    ],
)
def test_refused_beside_its_template(steps, words):
    load([jobflow(*steps)])
    [problem] = load_faults(jobflow(*steps), job_template())
    assert words in str(problem)


def test_a_step_gets_only_the_warnings_that_its_patch_causes():
    template = job_template("a", task(pod={"restartPolicy": "Always"}))
    flow = jobflow(step("a", patch={"spec": {"minAvailable": 1}}))
    assert [warning.path for warning in load([template, flow]).warnings] == [
        "spec.tasks[0].template.spec.restartPolicy",
        "spec.flows[0].patch.spec.minAvailable",
    ]


def test_a_template_in_another_namespace_is_pointed_out():
    [warning] = load([with_metadata(jobflow(), namespace="ml"), job_template()]).warnings
    assert "the one given here is in default (-n ml" in str(warning)


def test_a_thousand_patched_steps_are_checked_within_a_second(tmp_path):
    load([jobflow(), job_template()])
    objects = [jobflow(*chain(1000)), job_template()]
    (tmp_path / "f.yaml").write_text(yaml.dump_all(objects, Dumper=yaml.CSafeDumper))
    start = time.process_time()
    flow = read_flow(load([tmp_path / "f.yaml"]).objects[0])
    assert time.process_time() - start < 1
    assert len(flow.order) == 1000


@pytest.mark.parametrize("path", reference_files("manifests/jobflow/*.yaml"))
def test_published_manifests(path):
    if path.name == "volcano-patch-design--1.yaml":
        [problem] = load_faults(path, namespace="training")
        assert "the container 'cnn-mnist-torch' is split over two list items" in problem.message
        assert "- image:" in path.read_text().splitlines()[problem.line - 1]
    else:
        objects = load([path]).objects
        assert [check(obj)[0] for obj in objects] == objects


@pytest.mark.parametrize("path", reference_files("manifests/refused/jobflow--*.yaml"))
def test_published_faults(path):
    assert [p.message for p in load_faults(path)] == ["is required", "is not a known field"]
