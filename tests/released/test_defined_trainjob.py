"""A TrainJob that the released version stored under a user's definition outlasts the upgrade."""

import json
import subprocess

import pytest

from hyperfed import marks, registry
from hyperfed_sandbox.standin.node.kubelet import RUN_SECONDS
from tests.e2e import command
from tests.e2e.builders import manifest, nodes
from tests.e2e.federation import federation
from tests.released.test_upgrade import _environment, _sandbox_of, released  # noqa: F401
from tests.sdk.manifests.trainjobs import patching, trainjob
from tests.support import until

pytestmark = [pytest.mark.long, pytest.mark.timeout(600)]

_ROOT = {
    "name": "trainjob",
    "kind": {"group": registry.TRAINJOB.group, "version": "v1alpha1", "kind": "TrainJob"},
    "specDefinition": {
        "fragmentedPodSpecDefinition": {"resourcesPath": ".spec.trainer.resourcesPerNode"}
    },
    "scaleDefinition": {"replicasPath": ".spec.trainer.numNodes"},
    "statusDefinition": {
        "conditionsDefinition": {"path": ".status.conditions"},
        "statusMappings": {
            "completed": [{"byConditions": [{"type": "Complete", "status": "True"}]}]
        },
    },
}


def test_it_runs_on_and_can_be_applied_again(released, tmp_path):  # noqa: F811
    lasting = patching("runtimePatches", metadata={"annotations": {RUN_SECONDS: "inf"}})
    job = trainjob(nodes=2, gpus=8, on="torch-distributed", suspend=False, **lasting)
    spec = {"structureDefinition": {"rootComponent": _ROOT}}
    definition = manifest(registry.KARTA.api_version, "Karta", "trainjobs", spec=spec)
    with federation(tmp_path, {"west": [nodes(4)]}, sandbox=_sandbox_of(released)) as fed:
        words = [*command.HYPERFED, "--config", fed.box.config, "apply", "-f", "-"]
        text = "\n---\n".join(map(json.dumps, (definition, job)))
        subprocess.run(
            [*_environment(released["client"]), *words], input=text, text=True, check=True
        )
        until(lambda: len(fed["west"].pods("job")) == 2)
        first = fed["west"].get("TrainJob", "job")["metadata"]["uid"]

        released["hub"].unlink()
        fed.restart("hub")
        stored = fed.hub.get("trainjobs", "job")
        assert marks.OUTLINE in stored.metadata.annotations
        assert "unchanged" in fed.cli("apply", given=[job]).stdout
        new = fed.apply(trainjob("new", on="torch-distributed"))
        fed.waiting(new, "its agent is too old")

        released["agent"].unlink()
        fed.restart("agent/west")
        fed.reaches(new, "Completed")
        fed.cli("delete", "karta/trainjobs")
        fed.hub.patch(stored, patch={"metadata": {"labels": {"team": "a"}}})
        until(lambda: "team" in fed["west"].get("TrainJob", "job")["metadata"]["labels"])
        assert fed["west"].get("TrainJob", "job")["metadata"]["uid"] == first
        fed["west"].end("job")
        fed.reaches(stored, "Completed")
        fed.hub.delete(stored)
        until(lambda: not fed["west"].get("TrainJob", "job"))
        assert not fed.new_tracebacks()
