"""Tests the row that `get clusters` shows."""

import orjson

from hyperfed.resources import Resource
from hyperfed_cli.printers.tables import _cluster


def test_a_cards_memory_and_cores_are_not_listed_as_gpus():
    amounts = {"vgpu-number": "40", "vgpu-cores": "400", "vgpu-memory": "327680"}
    resources = {f"volcano.sh/{name}": {"free": n, "total": n} for name, n in amounts.items()}
    cluster = {"apiVersion": "hyperfed.io/v1alpha1", "kind": "Cluster", "metadata": {"name": "a"}}
    row = _cluster(Resource.from_json(orjson.dumps(cluster | {"status": {"resources": resources}})))
    assert (row["GPUS-TOTAL"], row["ACCELERATOR"]) == ("40", "volcano.sh/vgpu-number")
