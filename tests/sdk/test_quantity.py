import pytest
from hypothesis import given
from hypothesis import strategies as st

from hyperfed.quantity import (
    MAX_AMOUNT,
    accelerators_among,
    format_quantity,
    is_accelerator,
    is_extended,
    parse_quantity,
)


@pytest.mark.parametrize(
    ("value", "amount"),
    [
        *[(8, 8000), (0.1, 100), ("500m", 500), (".5", 500), ("-1", -1000), ("1n", 1)],
        *[("1k", 10**6), ("1Ki", 1024_000), ("1.5Gi", 3 * 2**29 * 1000), ("1e3", 10**6)],
        *[("1E-3", 1), ("1E", MAX_AMOUNT)],
    ],
)
def test_parse(value, amount):
    assert parse_quantity(value) == amount


@pytest.mark.parametrize("value", ["", "1K", "1GB", "1 Gi", "NaN", "1e999", "\u0663", True])
def test_what_is_no_quantity(value):
    with pytest.raises(ValueError, match="is not a quantity"):
        parse_quantity(value)


def test_only_bytes_get_a_binary_suffix():
    assert format_quantity(2**30 * 1000, "memory") == "1Gi"
    assert format_quantity(1024_000, "cpu") == "1024"
    assert format_quantity(1250, "nvidia.com/gpu") == "1250m"


@given(st.integers(0, MAX_AMOUNT), st.sampled_from(["cpu", "memory"]))
def test_formatting_is_exact(amount, resource):
    assert parse_quantity(format_quantity(amount, resource)) == amount


def test_extended_resources():
    names = ["cpu", "hugepages-2Mi", "kubernetes.io/a", "amd.com/gpu"]
    assert list(filter(is_extended, names)) == ["amd.com/gpu"]


NETWORK_DEVICES = """nvidia.com/hostdev nvidia.com/mlnxnics nvidia.com/roce_gdr nvidia.com/rail0
    mellanox.com/cx6_vf rdma/ib rdma/hca_shared_devices_a intel.com/intel_sriov_netdevice
    vpc.amazonaws.com/efa vpc.amazonaws.com/pod-eni networking.gke.io.networks/gpu-nic0.IP
    aliyun/erdma amd.com/vnic amd.com/nic hpe.com/cxi openshift.io/mlxnics"""
ACCELERATORS = """nvidia.com/gpu nvidia.com/mig-1g.10gb nvidia.com/gpu.shared nvidia.com/A100
    nvidia.com/GA102GL_A10 amd.com/gpu gpu.intel.com/i915 habana.ai/gaudi google.com/tpu
    aws.amazon.com/neuron huawei.com/Ascend910 cambricon.com/mlu example.com/default-gpu"""


@pytest.mark.parametrize("name", NETWORK_DEVICES.split())
def test_a_network_device_is_no_accelerator(name):
    assert not is_accelerator(name)
    assert accelerators_among(["cpu", name]) == []


@pytest.mark.parametrize("name", ACCELERATORS.split())
def test_an_accelerator_wins_over_a_device_of_unknown_name(name):
    assert accelerators_among(["example.com/fabric-a", name, "nvidia.com/gpumem"]) == [name]


def test_a_device_of_unknown_name_counts_where_no_other_does():
    assert accelerators_among(["example.com/processor", "rdma/ib"]) == ["example.com/processor"]
