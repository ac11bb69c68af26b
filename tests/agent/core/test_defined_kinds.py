"""Tests a user's kind whose pod specs have no place for our label, in virtual time."""

import pytest

from hyperfed.trees import read_definition, with_outline
from hyperfed_agent.core.resources import POD
from tests.agent.objects import CREATE, KEEP, REMOVE, TRAINER, KindWork, pod_spec

ROLES = ("learner", "actor")


def component(role, key):
    return {
        "name": role,
        "kind": {"group": "", "version": "v1", "kind": "Pod"},
        "ownerRef": "trainer",
        "specDefinition": {"podSpecPath": f".spec.{role}"},
        "podSelector": {"componentTypeSelector": {"keyPath": key, "value": role}},
    }


def trainer(name="j", phase=".status.state", key=".metadata.labels.role", **where):
    status = {
        "phaseDefinition": {"path": phase},
        "statusMappings": {"running": [{"byPhase": "Busy"}], "completed": [{"byPhase": "Done"}]},
    }
    kind = {"group": "example.com", "version": "v1", "kind": "Trainer"}
    structure = {
        "rootComponent": {"name": "trainer", "kind": kind, "statusDefinition": status},
        "childComponents": [component(role, key) for role in ROLES],
    }
    definition = read_definition({"spec": {"structureDefinition": structure}})
    work = KindWork(TRAINER, lambda _: {role: pod_spec() for role in ROLES}, name, **where)
    work.manifest = with_outline(work.manifest, definition)
    return work


@pytest.fixture(params=[".metadata.labels.role", ".metadata | .labels.role"], ids=["plain", "jq"])
def work(bench, request):
    work = trainer(key=request.param)
    bench.orders(work.order(CREATE))
    return work


def put_pod(bench, work, role, phase="Running", parent=None):
    owner = {"apiVersion": TRAINER.api_version, "kind": TRAINER.kind, "name": work.ref.name}
    owner |= {"uid": parent or bench.objects[work.ref]["metadata"]["uid"], "controller": True}
    ref = POD.at("default", f"{parent or 'j'}-{role}")
    metadata = {"namespace": "default", "name": ref.name, "uid": f"uid-{ref.name}"}
    metadata |= {"labels": {"role": role}, "ownerReferences": [owner]}
    pod = {
        "metadata": metadata,
        "spec": pod_spec() | {"nodeName": "n1"},
        "status": {"phase": phase},
    }
    bench.put({"apiVersion": "v1", "kind": "Pod"} | pod)
    return ref


def running(bench, work):
    return {task.name: task.running for task in bench.hub.child(work).tasks}


def test_pods_are_found_by_their_controller_and_sorted_by_selectors(bench, work):
    put_pod(bench, work, "learner", "Pending")
    put_pod(bench, work, "learner")
    stranger = put_pod(bench, work, "actor", parent="another-trainer")
    assert running(bench, work) == {"learner": 1, "actor": 0}
    bench.delete(stranger)
    actor = put_pod(bench, work, "actor")
    assert running(bench, work) == {"learner": 1, "actor": 1}
    bench.delete(actor)
    assert running(bench, work) == {"learner": 1, "actor": 0}


def test_pods_that_are_seen_before_their_job_count_too(bench, work):
    learner = put_pod(bench, work, "learner")
    bench.objects = dict(reversed(bench.objects.items()))
    bench.journal.clear()
    bench.restart()
    bench.orders(work.order(KEEP), full=True)
    assert running(bench, work) == {"learner": 1, "actor": 0}
    bench.orders(work.order(REMOVE))
    assert bench.hub.child(work).reason == "PodsRemain"
    bench.delete(learner)
    assert bench.hub.presence(work) == "GONE"


def test_the_definition_gives_the_phase_and_the_end_frees_the_gpus(bench, work):
    actor = put_pod(bench, work, "actor")
    for state, phase in (("Busy", "Running"), ("Done", "Completed")):
        bench.put(bench.objects[work.ref] | {"status": {"state": state}})
        assert bench.hub.child(work).phase == phase
    bench.advance(5)
    assert actor not in bench.objects


def test_a_pod_first_seen_after_the_end_counts_once(bench, work):
    bench.put(bench.objects[work.ref] | {"status": {"state": "Done"}})
    put_pod(bench, work, "actor", "Succeeded")
    ends = {task.name: task.succeeded for task in bench.hub.child(work).tasks}
    assert ends == {"learner": 0, "actor": 1}
