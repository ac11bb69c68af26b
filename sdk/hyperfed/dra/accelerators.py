"""Says which accelerator a DRA device is, by the name that a device plugin would give it."""

from collections.abc import Mapping

from hyperfed.quantity import UNIT
from hyperfed.sharing.mig import mig_share

_RESOURCES = {
    "gpu.intel.com": "gpu.intel.com/i915",
    "gaudi.intel.com": "habana.ai/gaudi",
    "neuron.aws.com": "aws.amazon.com/neuron",
}
_KINDS = ("gpu", "tpu", "npu")
_PRODUCT = ("productName", "model")


def resource_of(driver: str) -> str:
    """Return `nvidia.com/gpu` for `gpu.nvidia.com`, and "" for a driver of other devices."""
    kind, _, vendor = driver.partition(".")
    return _RESOURCES.get(driver) or (f"{vendor}/{kind}" if kind in _KINDS and vendor else "")


def share_of(driver: str, attributes: Mapping[str, object]) -> int:
    """Return how much of an accelerator the device is, in thousandths."""
    is_mig = attributes.get(f"{driver}/type") == "mig"
    return mig_share(str(attributes.get(f"{driver}/profile"))) if is_mig else UNIT


def product_of(driver: str, attributes: Mapping[str, object]) -> str:
    names = (attributes.get(f"{driver}/{name}") for name in _PRODUCT if resource_of(driver))
    return next((name for name in names if isinstance(name, str)), "")
