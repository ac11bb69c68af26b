"""Tests how nodes' and pods' annotations of shared cards are read, and a fleet's `sharing`."""

import pytest

from hyperfed.errors import InvalidError
from hyperfed.fleet import FleetCluster, load_fleet
from hyperfed.sharing.cards import GPU, HAMI, VGPU, Card, allocated, by_position, registered
from hyperfed.sharing.requests import CardRequest, pod_card_requests
from hyperfed.sharing.units import in_gpus

ENTRY = '{"id":"%s","count":10,"devmem":4096,"devcore":100,"health":%s}'


@pytest.mark.parametrize(
    ("scheme", "text", "slots"),
    [
        (HAMI, f"[{ENTRY % ('a', 'true')},{ENTRY % ('b', 'false')},{ENTRY % ('c', 'true')}]", 10),
        (HAMI, "a,10,4096,100,NVIDIA-T4,0,true:b,10,4096,100,NVIDIA-T4,0,false:", 10),
        (VGPU, "a,10,4096,NVIDIA-T4,true,hami-core:b,10,4096,NVIDIA-T4,false,hami-core:", 10),
        (VGPU, "a,10,4096,NVIDIA-T4,true,mig:", 1),
    ],
)
def test_unhealthy_and_cordoned_cards_have_no_slots(scheme, text, slots):
    annotations = {scheme.node_annotation: text, "hami.io/device-cordon": "x, c"}
    found, (first, *others) = registered(annotations, {scheme.cards: 1})
    assert (found, first) == (scheme, Card("a", slots, 4096, 100))
    assert not any(card.slots for card in others)
    assert registered(annotations, {scheme.cards: 0}) is None


@pytest.mark.parametrize("text", ["[", "[1]", '[{"id":"a","count":-1}]', "a,b,c:", "[]"])
def test_a_malformed_annotation_gives_no_usable_card(text):
    assert [c.slots for c in registered({HAMI.node_annotation: text}, {GPU: 1})[1]] == [0]


def test_a_pods_cards_are_summed_over_containers_and_named_by_position():
    text = "b,NVIDIA,1000,0:gone,NVIDIA,1,1:;b,NVIDIA,24,30:;junk;"
    assert by_position(allocated({HAMI.pod_annotation: text}) | {"cpu": 1}, ["a", "b"]) == {
        "card.hami.1.slots": 2000,
        "card.hami.1.memory": 1_024_000,
        "card.hami.1.cores": 30_000,
        "cpu": 1,
    }


def test_each_container_has_its_own_request():
    def asking(memory):
        return {"resources": {"limits": {HAMI.memory: memory}}}

    spec = {"initContainers": [asking(10), asking(30)], "containers": [asking(20), {}, asking(5)]}
    assert pod_card_requests(HAMI, spec) == tuple(CardRequest(1, n, 0, 0) for n in (20, 5, 30))


@pytest.mark.parametrize(
    ("sharing", "used", "free"),
    [
        ({"scheme": "mig-mixed", "profiles": {"1g.10gb": 4, "3g.40gb": 1}}, {}, 2000),
        ({"scheme": "mig-single", "profiles": {"1g.10gb": 7}}, {GPU: 7}, 1000),
        ({"scheme": "mps", "replicas": 4, "renamed": True}, {f"{GPU}.shared": 1}, 1750),
        ({"scheme": "hami"}, {GPU: 1}, 1000),
        ({"scheme": "volcano-vgpu"}, {VGPU.cards: 2}, 0),
    ],
)
def test_physical_gpus_are_counted_through_any_scheme(sharing, used, free):
    group = {"resources": {GPU: 2}, "sharing": sharing, "used": used}
    [node] = FleetCluster(name="a", nodes=[group]).expand()
    has = node.allocatable
    left = {name: amount - node.used.get(name, 0) for name, amount in has.items()}
    assert [in_gpus(amounts, node.labels, has) for amounts in (has, left)] == [2000, free]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ("sharing: {scheme: mps}", "sharing.replicas: is required for mps"),
        ("sharing: {scheme: hami, renamed: true}", "renamed: means nothing for hami"),
        ("sharing: {scheme: hami, memory: 80}", "memory: must be a card's memory"),
        ("sharing: {scheme: hami}, used: {nvidia.com/gpu: 3}", "counts whole cards here"),
        ("sharing: {scheme: mig-mixed, profiles: {huge: 1}}", "is not a MIG profile"),
        ("sharing: {scheme: mig-mixed, profiles: {3g.40gb: 3}}", "don't fit on one GPU"),
        ("sharing: {scheme: mig-single, profiles: {1g.5gb: 1, 2g.10gb: 1}}", "has one profile"),
        ("sharing: {scheme: slices}", "time-slicing"),
    ],
)
def test_faults_of_a_fleet_file(tmp_path, fields, expected):
    path = tmp_path / "fleet.yaml"
    path.write_text(f"clusters: [{{name: a, nodes: [{{resources: {{{GPU}: 2}}, {fields}}}]}}]")
    with pytest.raises(InvalidError) as caught:
        load_fleet(path)
    assert expected in str(caught.value)
