"""The simulation notices when a guard of the hardware's promises is broken on purpose."""

from itertools import islice

import pytest

from hyperfed.dra import mark
from hyperfed_agent.core.attempts import partitions
from hyperfed_hub.assignments import transaction
from hyperfed_hub.lifecycle import observation
from hyperfed_hub.lifecycle.gpu_types import GpuTypes
from hyperfed_hub.placement import required_nodes
from hyperfed_hub.placement.missing import _Builder
from hyperfed_hub.plugins.mutators.device_claims import ResolveDeviceClaims
from hyperfed_hub.plugins.topology.domains import Room
from tests.simulation.hardware.needs import RACK
from tests.simulation.timeline import Violation
from tests.simulation.world import hardware_seeds, simulate


def pods_are_held_to_a_block_instead_of_a_rack(monkeypatch):
    def without_racks(selector, write=required_nodes.as_expressions):
        return write(tuple(each for each in selector if each.key != RACK))

    monkeypatch.setattr(required_nodes, "as_expressions", without_racks)


def a_gate_is_lifted_without_a_domain(monkeypatch):
    monkeypatch.setattr(partitions, "_narrowed", lambda affinity, domain: affinity)


def pods_are_not_held_to_their_type(monkeypatch):
    monkeypatch.setattr(transaction, "gpu_nodes", lambda *_: ())


def a_later_child_chooses_its_own_type(monkeypatch):
    monkeypatch.setattr(_Builder, "_gpu_types", {})


def an_adopted_child_is_created_again_as_recorded(monkeypatch):
    monkeypatch.setattr(GpuTypes, "learn", lambda _: None)
    monkeypatch.setattr(observation, "_keeps_its_place", lambda _: True)


def a_claim_costs_one_gpu(monkeypatch):
    def mutate(_, template, text):
        claims = mark.read_mark(text, template.namespace)
        cheap = {
            ref: claim._replace(charge=tuple((name, 1000) for name, _ in claim.charge))
            for ref, claim in claims.items()
        }
        return template.with_claims(mark.mark_of(cheap))

    monkeypatch.setattr(ResolveDeviceClaims, "mutate", mutate)


def a_domain_seems_to_have_less_room(monkeypatch):
    among = Room.among
    monkeypatch.setattr(Room, "among", lambda room, nodes: max(among(room, nodes) - 1, 0))


# The search begins at `first`, which only saves time.
@pytest.mark.parametrize(
    ("sabotage", "words", "first"),
    [
        (pods_are_held_to_a_block_instead_of_a_rack, "promise 11: a child", 19),
        (a_gate_is_lifted_without_a_domain, "promise 11: a partition", 40),
        (pods_are_not_held_to_their_type, "promise 12", 18),
        (a_later_child_chooses_its_own_type, "promise 12", 23),
        (an_adopted_child_is_created_again_as_recorded, "promise 12", 23),
        (a_claim_costs_one_gpu, "from a quota of", 66),
        (a_domain_seems_to_have_less_room, "promise 13", 19),
    ],
)
def test_a_broken_guard_is_caught(monkeypatch, sabotage, words, first):
    sabotage(monkeypatch)
    results = map(simulate, islice(hardware_seeds(first), 300))
    failures = (result for result in results if isinstance(result.error, Violation))
    caught = next((result for result in failures if words in str(result.error)), None)
    assert caught
    monkeypatch.undo()
    assert simulate(caught.seed).error is None
