"""Fleet files, which describe clusters for the sandbox and for planning without a hub."""

from hyperfed.fleet.file import Fleet, FleetCluster, FleetNode, NodeGroup, load_fleet

__all__ = ["Fleet", "FleetCluster", "FleetNode", "NodeGroup", "load_fleet"]
