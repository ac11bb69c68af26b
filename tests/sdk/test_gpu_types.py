"""Products reduce to short types, and a job's list matches those by whole words."""

import pytest

from hyperfed.errors import InvalidError
from hyperfed.gpu_types import acceptable, matches, type_of_product
from hyperfed.manifests.validation.annotations import read_options

PRODUCTS = {
    "H100": [
        "NVIDIA-H100-80GB-HBM3",
        "NVIDIA H100 80GB HBM3",
        "NVIDIA-H100-80GB-HBM3-MIG-1g.10gb",
        "nvidia-h100-mega-80gb",
        "h100",
    ],
    "H100-PCIE": ["NVIDIA-H100-PCIe"],
    "H100-NVL": ["NVIDIA-H100-NVL"],
    "H200": ["NVIDIA-H200", "nvidia-h200-141gb"],
    "A100-80GB": ["NVIDIA-A100-SXM4-80GB", "NVIDIA-A100-80GB-PCIe", "nvidia-a100-80gb"],
    "A100-40GB": ["NVIDIA-A100-PCIE-40GB", "A100-SXM4-40GB-MIG-1g.5gb-SHARED"],
    "V100-32GB": ["Tesla-V100-SXM2-32GB"],
    "T4": ["Tesla-T4", "Tesla-T4-SHARED", "nvidia-tesla-t4"],
    "A10G": ["NVIDIA-A10G"],
    "RTX-4090": ["NVIDIA-GeForce-RTX-4090"],
    "RTX-PRO-6000": ["NVIDIA-RTX-PRO-6000-Blackwell-Server-Edition", "nvidia-rtx-pro-6000"],
    "MI300X": ["AMD_Instinct_MI300X_OAM", "AMD Instinct MI300X VF"],
    "MI325X": ["AMD_Instinct_MI325_OAM"],
    "": ["", "nvidia"],
}


@pytest.mark.parametrize("expected", PRODUCTS)
def test_every_spelling_of_a_product_has_one_type(expected):
    assert set(map(type_of_product, PRODUCTS[expected])) == {expected}


@pytest.mark.parametrize(
    ("wanted", "gpu_type", "expected"),
    [
        ("A100", "A100-80GB", True),
        ("a100 80 gb", "A100-80GB", True),
        ("H100-80GB", "H100", True),
        ("NVIDIA-A100-SXM4-80GB", "A100-80GB", True),
        ("A100", "A10", False),
        ("A10", "A100-80GB", False),
        ("A10", "A10G", False),
        ("L4", "L40S", False),
        ("A100-80GB", "A100-40GB", False),
        ("A100-80GB", "A100", False),
        ("H100-PCIe", "H100", False),
        ("H200", "GH200", False),
    ],
)
def test_matching(wanted, gpu_type, expected):
    assert matches(wanted, gpu_type) is expected


def test_the_list_decides_the_order():
    existing = ["A100-80GB", "T4", "H100-NVL", "A100-40GB", "H100"]
    ordered = acceptable(["A100-80GB", "H100", "A100"], existing)
    assert ordered == ["A100-80GB", "H100", "H100-NVL", "A100-40GB"]


def test_the_annotation_is_read_without_regard_to_case_and_spaces():
    options = read_options({"hyperfed.io/gpu-types": " h100, a100 80gb ,H100"})
    assert options.gpu_types == ("H100", "A100-80GB")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("gpu-types", "", "is not a GPU type"),
        ("gpu-types", "H100,,A100", "is not a GPU type"),
        ("gpu-types", "H100|A100", "is not a GPU type"),
        ("gpu-types", "H" * 64, "is not a GPU type"),
        ("gpu-types", ",".join("ABCDEFGHIJKLMNOPQ"), "at most 16"),
        ("gpu-type", "H100", "gpu-types"),
    ],
)
def test_a_faulty_annotation_is_refused(name, text, message):
    with pytest.raises(InvalidError, match=message):
        read_options({f"hyperfed.io/{name}": text})
