"""A new kind is one folder and one line: here the folder `sweep`, and the line in the fixture."""

import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from hyperfed import marks, registry
from hyperfed.allowance import Allowance
from hyperfed.kinds.adapter import KindAdapter
from hyperfed.manifests.crds import crd_of
from hyperfed_agent.core.kinds.kinds import read_job, runnable
from hyperfed_agent.core.model import Ref
from hyperfed_cli.main import run
from tests.hub.kinds import SERVED, KindWorld

SWEEP = """\
apiVersion: sweeps.example.com/v1
kind: Sweep
metadata: {name: job}
spec:
  trials: 3
  template:
    spec:
      containers:
        - {name: main, image: train, resources: {limits: {nvidia.com/gpu: 8}}}
"""
FLEET = """\
clusters:
  - {name: small, nodes: [{count: 2, resources: {nvidia.com/gpu: 8}}]}
  - {name: large, nodes: [{count: 3, resources: {nvidia.com/gpu: 8}}]}
"""


@pytest.fixture
def sweep(monkeypatch):
    monkeypatch.setattr(registry, "_BY_WORD", dict(registry._BY_WORD))
    monkeypatch.setattr(registry, "_BY_TYPE", dict(registry._BY_TYPE))
    kind = registry.add_workload(
        "Sweep", "sweeps.example.com/v1", "tests.sdk.kinds.sweep.adapter:SweepAdapter"
    )
    yield kind
    registry.KINDS.remove(kind)


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYPERFED_CONFIG", "no-such-config.yaml")
    Path("fleet.yaml").write_text(FLEET)

    def printed(line, manifest=SWEEP, status=0):
        Path("sweep.yaml").write_text(manifest)
        with pytest.raises(SystemExit) as caught:
            run([*line.split(), "-f", "sweep.yaml"])
        out, err = capsys.readouterr()
        assert (caught.value.code or 0) == status, err
        return err if status else out

    return printed


def test_without_its_line_it_is_unknown(command):
    assert "is not supported" in command("validate", status=1)


def test_its_faults_are_named_with_their_lines(sweep, command):
    command("validate")
    faulty = SWEEP.replace("trials: 3", "trials: 0").replace("name: main", "name: Main")
    trials, name = command("validate", faulty, status=1).splitlines()
    assert "sweep.yaml:5: spec.trials: must be at least 1" in trials
    assert "sweep.yaml:9: spec.template.spec.containers[0].name" in name


def test_tree_counts_its_pods(sweep, command):
    [root] = yaml.safe_load(command("tree -o yaml"))["workloads"]
    [trial] = root["children"]
    assert (trial["name"], trial["desired"]) == ("trial", 3)
    assert trial["resources"]["min"] == {"nvidia.com/gpu": "24"}


def test_plan_finds_the_cluster_that_fits_it(sweep, command):
    verdict, _, child = command("plan --fleet fleet.yaml").splitlines()
    assert (verdict, child.split()) == ("sweep/job would start", ["job", "large", "3"])


def test_the_hub_places_it_and_the_agent_reads_its_state(sweep):
    world = KindWorld(west=4)
    world.serve("west", kinds=SERVED)
    world.apply(yaml.safe_load(SWEEP))
    assert "is the sweep operator installed there" in str(world.reasons())
    world.serve("west", kinds=[f"{sweep.api_version}/Sweep"])
    assert world.phase() == "Running"

    created, kind = world.manifest(), Ref(sweep.api_version, sweep.name)
    assert created["spec"]["template"]["metadata"]["annotations"] == {marks.POD_TASK: "trial"}
    assert runnable(kind)
    created["metadata"]["uid"] = "in-the-member"
    for condition, phase in [("Queued", "Pending"), ("Started", "Running"), ("Done", "Completed")]:
        status = {"conditions": [{"type": condition, "status": "True"}]}
        job = read_job("west", kind, created | {"status": status})
        assert (job.phase, job.replicas, job.unreadable) == (phase, 3, None)

    world.finish(phase=job.phase)
    assert [c["type"] for c in world.status()["conditions"]] == ["Completed", "Done"]


def test_an_agent_can_allow_it_and_a_control_cluster_gets_its_crd(sweep):
    assert Allowance.parse((), ["sweeps"]).kinds == ("sweep",)
    [version] = crd_of(sweep)["spec"]["versions"]
    spec = version["schema"]["openAPIV3Schema"]["properties"]["spec"]
    assert spec["properties"]["trials"] == {"type": "integer"}


def test_a_second_kind_of_one_name_needs_a_key():
    with pytest.raises(ValueError, match="give this one its own key"):
        registry.add_workload("Job", "example.com/v1", "nowhere:Adapter")


@pytest.mark.parametrize("kind", [k for k in registry.KINDS if k.workload], ids=lambda k: k.key)
def test_every_line_names_the_adapter_of_its_kind(kind):
    assert isinstance(kind.adapter, KindAdapter)
    assert kind.adapter.schema().model.model_fields["kind"].default == kind.name


def test_the_registry_imports_no_adapter_and_no_adapter_imports_pydantic():
    code = (
        "import sys, hyperfed.registry as r; print('hyperfed.kinds' in sys.modules);"
        "[k.adapter for k in (*r.KINDS, r.defined_kind('a.example/v1', 'A')) if k.workload];"
        "print('pydantic' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\nFalse\n"
