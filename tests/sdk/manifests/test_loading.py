"""Tests sources, places of faults, namespaces and normalising."""

import io
import subprocess
import sys
from datetime import date

import pytest
import yaml

from hyperfed import manifests, marks, registry
from hyperfed.errors import Problem
from hyperfed.manifests import check, load
from tests.sdk.manifests.builders import (
    fault,
    faults,
    load_faults,
    manifest,
    task,
    vcjob,
    with_metadata,
)
from tests.sdk.manifests.test_any_input import OBJECTS

FAULTY = """\
apiVersion: batch.volcano.sh/v1alpha1
kind: Job
metadata:
  name: demo
  annotations:
    hyperfed.io/suspnd: "true"
spec:
  maxRetrys: 2
  tasks:
    - name: worker
      replicas: "2"
      template:
        spec:
          containers:
            - name: main
              resources:
                limits:
                  nvidia.com/gpu: 0.5
"""


def names(loaded):
    return [obj["metadata"]["name"] for obj in loaded.objects]


def test_all_faults_of_all_sources_come_together_with_their_lines(tmp_path):
    (tmp_path / "a.yaml").write_text(FAULTY)
    (tmp_path / "b.yaml").write_text("kind: Nope\n---\na: [")
    problems = load_faults(tmp_path, tmp_path / "absent.yaml")
    assert [(p.file.rpartition("/")[2], p.line) for p in problems] == [
        *(("a.yaml", line) for line in (6, 8, 11, 15, 18)),
        *(("b.yaml", 1), ("b.yaml", 4), ("absent.yaml", 0)),
    ]
    assert [p.hint for p in problems[:2]] == ["did you mean suspend?", "did you mean maxRetry?"]


def test_a_document_locates_a_later_problem(tmp_path):
    path = tmp_path / "job.yaml"
    path.write_text("# first\n---\n" + yaml.dump(vcjob(task("a"), task("b"))))
    [document] = load([path]).documents
    problem = document.locate(Problem("no", "spec.tasks[1].name"))
    assert problem.file == str(path)
    assert path.read_text().splitlines()[problem.line - 1].endswith("name: b")


def test_a_folder_is_read_in_order_without_other_files_or_subfolders(tmp_path):
    (tmp_path / "inner.yaml").mkdir()
    for name in ("b.yml", "a.yaml", "c.txt", "inner.yaml/d.yaml"):
        (tmp_path / name).write_text(yaml.dump(vcjob(name=name[0])))
    assert names(load([str(tmp_path)])) == ["a", "b"]


def test_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(yaml.dump(vcjob()).encode())))
    assert [document.file for document in load(["-"]).documents] == ["<stdin>"]


def test_lists_plain_and_typed(tmp_path):
    typed = {"apiVersion": "v1", "kind": "NamespaceList", "items": [{"metadata": {"name": "b"}}]}
    path = tmp_path / "lists.yaml"
    path.write_text(yaml.dump_all([{"kind": "List", "items": [vcjob(name="a")]}, typed]))
    assert names(load([path])) == ["a", "b"]


def test_a_model_is_a_source():
    worker = manifests.Task(name="worker", replicas=2, template=task()["template"])
    spec = manifests.VCJobSpec(tasks=[worker], max_retry=1)
    model = manifests.VCJob(metadata=manifests.Metadata(name="demo"), spec=spec)
    assert load([model]).objects == load([vcjob(maxRetry=1)]).objects


@pytest.mark.parametrize("obj", OBJECTS, ids=lambda obj: obj["kind"])
def test_a_model_loses_nothing(obj):
    model = getattr(manifests, "VCJob" if obj["kind"] == "Job" else obj["kind"])
    assert model.model_validate(obj).model_dump(exclude_unset=True) == obj


@pytest.mark.parametrize("text", ["", "# nothing\n---\n", "kind: List\nitems: []"])
def test_empty_input(tmp_path, text):
    (tmp_path / "empty.yaml").write_text(text)
    assert "no object" in load_faults(tmp_path / "empty.yaml")[0].message


def test_an_empty_folder(tmp_path):
    assert "no file that ends in .yaml" in load_faults(tmp_path)[0].message


def test_the_same_object_twice():
    assert load_faults(vcjob(), vcjob())[0].message == "vcjob/demo is given twice"
    generated = vcjob() | {"metadata": {"generateName": "run-"}}
    others = [vcjob(), with_metadata(vcjob(), namespace="b"), generated, generated]
    assert len(load(others).objects) == 4


def test_namespaces():
    def namespace(obj, asked):
        return check(obj, namespace=asked)[0]["metadata"].get("namespace")

    own = with_metadata(vcjob(), namespace="a")
    assert [namespace(vcjob(), None), namespace(vcjob(), "b")] == ["default", "b"]
    assert [namespace(own, None), namespace(own, "a")] == ["a", "a"]
    assert "is 'a', but the namespace 'b'" in fault(own, namespace="b")
    assert namespace(with_metadata(manifest(registry.QUEUE), namespace="a"), "b") is None


def test_an_exported_object_loses_what_its_server_wrote():
    exported = with_metadata(
        vcjob(queue=None) | {"status": {"running": 2}},
        uid="1",
        generation=4,
        creationTimestamp="2025-01-01T00:00:00Z",
        resourceVersion="17",
        managedFields=[{"fieldsV1": {"f:spec": {}}}],
        finalizers=["example.com/hold"],
        labels={marks.MANAGED: "true"},
        annotations={"kubectl.kubernetes.io/last-applied-configuration": "{}", marks.ATTEMPT: "1"},
    )
    obj, warnings = check(exported)
    assert obj == with_metadata(check(vcjob())[0], resourceVersion="17")
    assert [warning.path for warning in warnings] == ["metadata.finalizers"]
    assert list(obj["spec"]) == ["tasks"]


@pytest.mark.parametrize(
    ("obj", "expected"),
    [
        (vcjob(name=None), "metadata.name: is required"),
        (vcjob(name="My_Job"), "only lower-case letters"),
        (with_metadata(vcjob(), labels={"v": 1}), "must be a string, not a number (put it in quo"),
        (with_metadata(vcjob(), labels={"a b": "c"}), "metadata.labels[a b]:"),
        (with_metadata(vcjob(), annotations={"a": "x" * 2**18}), "256 KiB"),
        (with_metadata(vcjob(), labels={"team:a": None}), "is a space missing after its colon?"),
        (with_metadata(vcjob(), labels={"day": date.min}), "labels.day: a date can't be written"),
        (vcjob(maxRetry=float("nan")), "spec.maxRetry: a number must be finite"),
        (vcjob(queue="\ud800"), "not valid Unicode"),
        (vcjob(max_retry=1), "did you mean maxRetry?"),
        (vcjob() | {"queue": "a"}, "a field of spec; is this indented too little?"),
        (vcjob(task(queue="a")), "is this indented too much?"),
        (
            vcjob() | {"apiVersion": "batch/v1"},
            "did you mean apiVersion: batch.volcano.sh/v1alpha1",
        ),
        ([vcjob()], "a document must be a mapping, not a list"),
    ],
)
def test_faults_of_any_kind(obj, expected):
    assert expected in fault(obj)


def test_a_misspelt_field_hides_no_other_fault():
    assert len(faults(vcjob(minAvailable=3, queu="a"))) == 2


def test_the_light_modules_import_no_pydantic():
    modules = (
        "hyperfed.registry, hyperfed.kinds.hyperjob.splitting, "
        "hyperfed.manifests.validation.annotations"
    )
    code = f"import sys, {modules}; print('pydantic' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
