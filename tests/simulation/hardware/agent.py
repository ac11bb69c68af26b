"""Simulates an agent that also reads its member's network and DRA objects."""

from functools import partial

from hyperfed import features
from hyperfed.dra.objects import read_class, read_slice
from hyperfed_agent.core.cluster import readers
from hyperfed_agent.core.cluster.devices import read_claim
from hyperfed_agent.core.cluster.hypernodes import read_hypernode
from hyperfed_agent.core.cluster.topology import ClusterTopology
from hyperfed_agent.core.model import Ref
from tests.simulation.agent import Agent
from tests.simulation.hardware.machines import hypernodes
from tests.simulation.hardware.needs import BLOCK, DRA, RACK

_CLAIM_KINDS = ("ResourceClaim", "ResourceClaimTemplate")


class HardwareAgent(Agent):
    def _make_watches(self, watch):
        cluster, devices = self._cluster, self._core.devices
        labels = (RACK, BLOCK) if cluster.network == "labels" else ()
        self._topology = ClusterTopology(labels, self._core.node_changed)
        if cluster.network == "hypernodes":
            tree = map(read_hypernode, hypernodes(cluster.machines))
            self._topology.sources_changed(tree, (), "")
        claims = {
            kind: watch(partial(read_claim, Ref(DRA, kind)), devices.claim_changed, None)
            for kind in _CLAIM_KINDS
        }
        return super()._make_watches(watch) | {
            "Node": watch(readers.read_node, self._topology.node_changed, None),
            "DeviceClass": watch(read_class, devices.tracker.class_changed, None),
            "ResourceSlice": watch(read_slice, devices.tracker.slice_changed, None),
            **claims,
        }

    def _watches_of(self, ref, obj):
        """The hub's templates are also watched as dependencies."""
        own = super()._watches_of(ref, obj)
        return [*own, self.watches["other"]] if ref.kind == "ResourceClaimTemplate" else own

    def _member_info(self, trouble):
        self._core.devices.watches_changed("" if self._synced else None)
        info = super()._member_info(trouble)
        info.features.extend(sorted(features.ALL))
        info.dependency_kinds.extend(f"{DRA}/{kind}" for kind in _CLAIM_KINDS)
        info.topology.CopyFrom(self._topology.message)
        return info
