"""Describes what a job asks of the hardware, and writes that into its manifest."""

from typing import NamedTuple

RACK, BLOCK = "example.com/rack", "example.com/block"
DRIVER, DRA = "gpu.nvidia.com", "resource.k8s.io/v1"
PARTITION_PODS = 2

_KUEUE = "kueue.x-k8s.io/podset-"
_LABELS = {"rack": RACK, "block": BLOCK}
_LISTS = ((), ("H100",), ("A100",), ("H100", "A100"), ("H100", "A100"), ("A100-80GB", "H100"))


class Needs(NamedTuple):
    gpu_types: tuple[str, ...] = ()
    within: str = ""
    """The tier of which one domain must have all pods of a child: rack or block."""
    soft: bool = False
    """It prefers a tight domain. Only without `within`."""
    partitioned: bool = False
    """Each partition must be in one rack."""
    by_label: bool = False
    """It says so in Kueue's annotations, and not in Volcano's fields."""
    claims: bool = False
    """Its GPUs come from DRA."""

    def accepts(self, gpu_type):
        beginnings = (gpu_type, gpu_type.partition("-")[0])
        return not self.gpu_types or any(each in beginnings for each in self.gpu_types)


def with_needs(shape, random):
    within = random.choice(("", "", "rack", "rack", "block"))
    needs = Needs(
        random.choice(_LISTS),
        within,
        soft=not within and random.random() < 0.4,
        partitioned=within != "rack" and shape.kind != "static" and random.random() < 0.4,
        by_label=random.random() < 0.3,
        claims=random.random() < 0.3,
    )
    shape = shape._replace(needs=needs, gpus=random.choice((4, 4, 8)))
    # Lasting jobs are what others still wait behind once all is quiet.
    shape = shape._replace(endless=random.random() < 0.5)
    if needs.claims and random.random() < 0.5:
        shape = shape._replace(queue="team", gpus=4)
    return resized(shape, random)


def resized(shape, random):
    sizes = {"static": (2, 3, 4), "auto": (2, 3, 4, 6)}.get(shape.kind, (1, 2, 2, 3))
    if shape.needs.partitioned:
        sizes = (2, 4, 6) if shape.kind == "auto" else (2, 4)
    return shape._replace(pods=random.choice(sizes))


def retyped(shape, random):
    return shape._replace(needs=shape.needs._replace(gpu_types=random.choice(_LISTS)))


def annotations_of(shape):
    needs, notes = shape.needs, {}
    if needs and needs.gpu_types:
        notes["hyperfed.io/gpu-types"] = ",".join(needs.gpu_types)
    if needs and needs.claims and shape.kind in ("static", "auto"):
        notes["hyperfed.io/claimed-gpus"] = f"gpus-{shape.gpus}={shape.gpus}"
    return notes


def add_needs(spec, shape):
    """Changes the spec of a VCJob."""
    needs, [task] = shape.needs, spec["tasks"]
    if needs.by_label:
        task["template"]["metadata"] = {"annotations": _in_kueues_words(needs)}
    else:
        _add_volcanos_fields(spec, task, needs)
    if needs.claims:
        pod = task["template"]["spec"]
        pod["resourceClaims"] = [{"name": "g", "resourceClaimTemplateName": f"gpus-{shape.gpus}"}]
        pod["containers"][0]["resources"] = {"claims": [{"name": "g"}]}


def _in_kueues_words(needs):
    notes = {"required-topology": _LABELS[needs.within]} if needs.within else {}
    if needs.soft:
        notes["preferred-topology"] = RACK
    if needs.partitioned:
        notes |= {"slice-required-topology": RACK, "slice-size": str(PARTITION_PODS)}
    return {_KUEUE + key: value for key, value in notes.items()}


def _add_volcanos_fields(spec, task, needs):
    if needs.within:
        spec["networkTopology"] = {"mode": "hard", "highestTierName": needs.within}
    elif needs.soft:
        spec["networkTopology"] = {"mode": "soft"}
    if needs.partitioned:
        task["partitionPolicy"] = {
            "totalPartitions": task["replicas"] // PARTITION_PODS,
            "partitionSize": PARTITION_PODS,
            "networkTopology": {"mode": "hard", "highestTierAllowed": 1},
        }


def claim_spec(gpus):
    request = {"name": "gpus", "exactly": {"deviceClassName": DRIVER, "count": gpus}}
    return {"devices": {"requests": [request]}}
