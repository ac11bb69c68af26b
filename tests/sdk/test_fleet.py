import pytest

from hyperfed.errors import InvalidError
from hyperfed.fleet import FleetNode, load_fleet
from hyperfed.manifests import check
from hyperfed.pods import Taint

FLEET = """\
clusters:
  - name: west
    region: us-west
    labels: {tier: gold}
    taints: [{key: team, effect: NoSchedule}]
    autoscaling: [{maxNodes: 3, resources: {cpu: 4}}]
    nodes:
      - count: 2
        resources: {cpu: 1.5, pods: 20}
      - count: 1
        resources: {nvidia.com/gpu: 8}
        used: {nvidia.com/gpu: 6}
        labels: {kubernetes.io/arch: arm64}
        taints: [{key: a, value: b, effect: NoExecute}]
        unschedulable: true
  - name: east
"""


def load(tmp_path, text=FLEET):
    path = tmp_path / "fleet.yaml"
    path.write_text(text)
    return load_fleet(path)


def test_groups_expand_into_numbered_nodes(tmp_path):
    west, east = load(tmp_path).clusters
    first, second, third = west.expand()
    assert (first.name, second.name, east.expand()) == ("west-0", "west-1", [])
    assert first.allocatable == {"cpu": 1500, "pods": 20_000}
    assert third == FleetNode(
        name="west-2",
        labels={
            "kubernetes.io/hostname": "west-2",
            "kubernetes.io/os": "linux",
            "kubernetes.io/arch": "arm64",
        },
        taints=(Taint("a", "b", "NoExecute"),),
        unschedulable=True,
        allocatable={"nvidia.com/gpu": 8000, "pods": 110_000},
        used={"nvidia.com/gpu": 6000},
    )


def test_a_cluster_gives_a_valid_manifest(tmp_path):
    manifest = load(tmp_path).clusters[0].manifest()
    assert check(manifest) == (manifest, [])
    assert manifest["metadata"] == {"name": "west", "labels": {"tier": "gold"}}
    assert manifest["spec"] == {
        "region": "us-west",
        "taints": [{"key": "team", "effect": "NoSchedule"}],
        "autoscaling": [{"maxNodes": 3, "resources": {"cpu": 4}}],
    }


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("name: east", "name: west", ":16: clusters[1].name: 'west' is used twice"),
        ("name: west", "name: " + "w" * 62, ":2: clusters[0].name: may have 61 characters"),
        (
            "gpu: 6",
            "gpu: 9",
            ":12: clusters[0].nodes[1].used[nvidia.com/gpu]: 9 is more than the 8",
        ),
        (
            "count: 2",
            "count: 1000000000",
            ":8: clusters[0].nodes[0].count: must be at most 100,000",
        ),
        ("count: 2", "count: 100000", "100,001 nodes are over the limit"),
        ("count: 2", "cuont: 2", "did you mean count?"),
        ("cpu: 1.5", "gpu: 8", "needs a domain prefix"),
        ("cpu: 1.5", "memory: 1TB", "is not a quantity"),
        ("region: us-west", "name: again", ":3: the key 'name' is on line 2"),
        (FLEET, "", "holds one document"),
        (FLEET, "clusters: []", "must not be empty"),
        (FLEET, "- name: west", "must be a mapping"),
    ],
)
def test_faults(tmp_path, old, new, expected):
    with pytest.raises(InvalidError, match=r"fleet\.yaml") as caught:
        load(tmp_path, FLEET.replace(old, new))
    assert expected in str(caught.value)


def test_a_missing_file(tmp_path):
    with pytest.raises(InvalidError, match="can't be read"):
        load_fleet(tmp_path / "absent.yaml")
