"""Draws the nodes of a member, and builds the objects that tell its agent about them."""

from typing import NamedTuple

from tests.simulation.hardware.needs import BLOCK, DRIVER, RACK

PRODUCTS = {
    "H100": "NVIDIA H100 80GB HBM3",
    "A100-80GB": "NVIDIA A100-SXM4-80GB",
    "A100-40GB": "NVIDIA A100-SXM4-40GB",
}
_INSTANCES = {"H100": "p5.48xlarge", "A100-80GB": "p4de.24xlarge", "A100-40GB": "p4d.24xlarge"}
_PRODUCT, _INSTANCE = "nvidia.com/gpu.product", "node.kubernetes.io/instance-type"


class Machine(NamedTuple):
    """The truth about a node. The hub has to work it out from labels and other objects."""

    gpu_type: str
    block: str
    rack: str
    """Unique in its cluster. The value of its label is unique only in its block."""
    dra: bool
    named_by: str
    """What gives its type away: product, instance, override, or else its devices."""

    def labels(self, network):
        product = PRODUCTS[self.gpu_type].replace(" ", "-")
        labels = {
            "product": {_PRODUCT: product},
            "instance": {_INSTANCE: _INSTANCES[self.gpu_type]},
            # The label that the override corrects is wrong on purpose.
            "override": {"hyperfed.io/gpu-type": self.gpu_type, _INSTANCE: _INSTANCES["H100"]},
            "devices": {},
        }[self.named_by]
        place = {BLOCK: self.block, RACK: self.rack.removeprefix(f"{self.block}-")}
        return labels | place if network == "labels" else labels


def random_machines(random):
    types = random.sample(list(PRODUCTS), random.choice((1, 2, 2, 3)))
    dra_share, machines = random.choice((0, 0, 0.5, 1)), []
    for rack in range(random.randint(2, 3)):
        usual, block = random.choice(types), f"b{rack // 2}"
        for _ in range(random.randint(1, 2)):
            gpu_type = usual if random.random() < 0.7 else random.choice(types)
            dra = random.random() < dra_share
            named_by = random.choice(("product", "instance", "override", *["devices"] * 3 * dra))
            machines.append(Machine(gpu_type, block, f"{block}-r{rack % 2}", dra, named_by))
    return machines


def hypernodes(machines):
    """`machines` are by node name."""
    members = {}
    for node, machine in machines.items():
        members.setdefault((machine.rack, 1, "rack", "Node"), {})[node] = None
        members.setdefault((machine.block, 2, "block", "HyperNode"), {})[machine.rack] = None
    for (name, tier, tier_name, kind), own in members.items():
        listed = [{"type": kind, "selector": {"exactMatch": {"name": each}}} for each in own]
        spec = {"tier": tier, "tierName": tier_name, "members": listed}
        yield {"metadata": {"name": name}, "spec": spec}


def slice_spec(node, machine, count):
    attributes = {"productName": {"string": PRODUCTS[machine.gpu_type]}}
    return {
        "driver": DRIVER,
        "nodeName": node,
        "pool": {"name": node, "generation": 1, "resourceSliceCount": 1},
        "devices": [{"name": f"d{index}", "attributes": attributes} for index in range(count)],
    }
