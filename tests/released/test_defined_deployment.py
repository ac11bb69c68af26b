"""A Deployment that the released version stored under a user's definition keeps running."""

import json
from pathlib import Path
from types import SimpleNamespace

from hyperfed import registry
from hyperfed.manifests import check
from hyperfed_services.api.changes import change_for
from hyperfed_services.store import format as fmt
from hyperfed_services.store.format import Stored
from tests.hub.kinds import UNDER_VOLCANO, KindWorld

RELEASED = json.loads((Path(__file__).parent / "a86b07d/deployment.json").read_text())


def stored():
    own = {"uid": "u", "generation": 1, "creationTimestamp": "2026-01-01T00:00:00Z"}
    obj = RELEASED["stored"]
    return Stored(obj | {"metadata": obj["metadata"] | own}, 0)


def test_it_keeps_its_key_and_its_template():
    old = stored()
    assert fmt.object_key(old.kind, old.name) == fmt.key(fmt.OBJECTS, RELEASED["key"], *old.name)
    assert old.workload.groups[""].template.digest == RELEASED["digest"]
    assert registry.find_kind(RELEASED["key"]) == old.kind


def test_applying_the_same_files_changes_nothing():
    old, definition = stored(), check(RELEASED["definition"])[0]
    listers = SimpleNamespace(objects={old.kind: {old.name: old}})
    again = check(RELEASED["applied"], definitions=[definition])[0]
    assert not change_for(again, listers, 1).writes


def test_a_released_agent_runs_it_but_no_built_in_one():
    world = KindWorld(a=1)
    world.serve("a", UNDER_VOLCANO, features=frozenset())
    world.uids["web"] = "u"
    world.state.put_workload(stored().workload)
    world.apply(RELEASED["applied"] | {"metadata": {"name": "new"}})
    assert world.running("web") == {"a": 2}
    assert world.reasons("new")["a"][0] == "its agent is too old to run a Deployment; upgrade it"
