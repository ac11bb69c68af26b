import pytest

from hyperfed.errors import InvalidError
from hyperfed.fleet import load_fleet
from hyperfed.fleet.device_objects import device_objects
from hyperfed.sharing.mig import mig_share

FLEET = """\
clusters:
  - name: west
    nodes:
      - count: 2
        resources: {cpu: 8}
        devices:
          - class: gpu.nvidia.com
            count: 2
            used: 1
            attributes: {productName: NVIDIA A100-SXM4-80GB, driverVersion: 570.1.0}
          - {class: mig.nvidia.com, count: 3, attributes: {profile: 3g.40gb}}
          - {class: mig.nvidia.com, attributes: {profile: 1g.10gb}}
          - class: nic.example.com
            count: 130
            attributes: {rdma: true, numa: 0, firmware: {version: 1.2.3}}
            capacity: {bandwidth: 400G}
"""


def objects(tmp_path, kind, text=FLEET):
    (path := tmp_path / "fleet.yaml").write_text(text)
    found = device_objects(load_fleet(path).clusters[0])
    return {obj["metadata"]["name"]: obj for obj in found if obj["kind"] == kind}


def test_a_class_selects_by_driver_and_type(tmp_path):
    classes = objects(tmp_path, "DeviceClass")
    said = {name: c["spec"]["selectors"][0]["cel"]["expression"] for name, c in classes.items()}
    assert said["nic.example.com"] == "device.driver == 'nic.example.com'"
    assert said["mig.nvidia.com"] == (
        "device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig'"
    )


def test_gpus_get_what_their_driver_publishes(tmp_path):
    slices = objects(tmp_path, "ResourceSlice")
    devices = slices["west-1-gpu.nvidia.com-0"]["spec"]["devices"]
    gpu, _, *migs = devices
    assert gpu["capacity"] == {"memory": {"value": "80Gi"}}
    assert gpu["attributes"]["architecture"] == {"string": "Ampere"}
    assert gpu["attributes"]["driverVersion"] == {"version": "570.1.0"}
    assert [m["name"] for m in migs] == [
        "gpu-2-mig-3g40gb-0",
        "gpu-2-mig-3g40gb-1",
        "gpu-3-mig-3g40gb-0",
        "gpu-2-mig-1g10gb-2",
    ]
    parents = [m["attributes"]["parentUUID"]["string"] for m in migs]
    assert [parent == parents[0] for parent in parents] == [True, True, False, True]
    assert migs[3]["capacity"] == {"memory": {"value": "10Gi"}}
    both = devices + slices["west-0-gpu.nvidia.com-0"]["spec"]["devices"]
    assert len({d["attributes"]["uuid"]["string"] for d in both}) == 12


def test_a_large_pool_takes_several_slices(tmp_path):
    spec = objects(tmp_path, "ResourceSlice")["west-0-nic.example.com-1"]["spec"]
    assert spec["pool"] == {"name": "west-0", "generation": 1, "resourceSliceCount": 2}
    assert spec["devices"][1] == {
        "name": "device-129",
        "attributes": {
            "rdma": {"bool": True},
            "numa": {"int": 0},
            "firmware": {"version": "1.2.3"},
        },
        "capacity": {"bandwidth": {"value": "400G"}},
    }


def test_other_tenants_hold_allocated_claims(tmp_path):
    claims = objects(tmp_path, "ResourceClaim")
    assert claims["west-1-0"]["status"]["allocation"]["devices"]["results"] == [
        {"request": "device-0", "driver": "gpu.nvidia.com", "pool": "west-1", "device": "gpu-0"}
    ]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("used: 1", "used: 3", ":9: clusters[0].nodes[0].devices[0].used: 3 is more than the 2"),
        ("- class: gpu", "- klass: gpu", "did you mean class?"),
        ("570.1.0", "570", "driverVersion: must be a version with three numbers"),
        ("1.2.3", "'1.2'", "firmware: a version has three numbers"),
        ("numa: 0", "numa: 0.5", "numa: must be a string, a whole number"),
        ("numa: 0", "numa-node: 0", "letters, digits and underscores"),
        ("numa: 0", 'type: "a\'b"', "type: must be a word"),
        ("numa: 0", ", ".join(f"a{i}: 0" for i in range(30)), "may have 30 attributes"),
        ("400G", "fast", "is not a quantity"),
        ("profile: 1g.10gb", "uuid: x", "a MIG device needs a profile"),
        ("profile: 1g.10gb", "type: gpu", "already stands for the driver gpu.nvidia.com and the"),
        ("count: 130", "count: 1024", "1,030 devices are over a node's limit"),
        ("- count: 2", "- count: 90000", "devices are over the limit of 1,000,000"),
    ],
)
def test_faults(tmp_path, old, new, expected):
    with pytest.raises(InvalidError) as caught:
        objects(tmp_path, "", FLEET.replace(old, new))
    assert expected in str(caught.value)


def test_a_mig_slice_costs_its_part_of_the_compute_slices():
    shares = {"1g.10gb": 142, "1g.10gb+me": 142, "1c.3g.40gb": 142, "3g.40gb": 428}
    shares |= {"7g.80gb": 1000, "2g.12gb": 500, "unheard-of": 1000}
    assert {profile: mig_share(profile) for profile in shares} == shares
