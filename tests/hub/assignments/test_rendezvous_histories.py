"""Runs the random histories again, with a plugin in every HyperJob."""

import os

import pytest

from hyperfed_hub.model.records import Stage
from tests.hub.test_random_histories import History

NETWORKS = {"a": "fabric", "b": "fabric", "c": "other"}


class MeetingHistory(History):
    def __init__(self, seed):
        super().__init__(seed)
        self.world.on_change = self.after_write

    def manifest(self, name):
        obj = super().manifest(name)
        if obj["kind"] == "HyperJob":
            obj["spec"].pop("minAvailable", None)
            obj["spec"]["plugins"] = {"pytorch": []}
        return obj

    def step(self):
        for name in self.world.members:
            cluster = self.world.state.catalog.clusters[name]
            if not cluster.network:
                fields = {"unschedulable": cluster.cordoned, "draining": cluster.draining}
                self.world.configure(name, network=NETWORKS[name], **fields)
        super().step()

    def after_write(self, uid, before, after):
        self.oracle.after_write(uid, before, after)
        children = list(after.children.values()) if after else []
        placed = [child for child in children if child.placed and child.seat]
        if placed and not any(child.stage is Stage.ENDED for child in children):
            [(_, meeting)] = {(child.attempt, child.seat.meeting) for child in placed}
            assert meeting.nodes == sum(child.template.pods for child in placed)
            assert len({NETWORKS[child.cluster] for child in placed}) == 1


@pytest.mark.parametrize("seed", range(int(os.environ.get("HYPERFED_SEEDS", "10"))))
def test_a_process_group_is_always_whole_in_one_attempt_and_one_network(seed):
    history = MeetingHistory(seed)
    for _ in range(60):
        history.step()
    history.heal()
    history.oracle.at_rest()


class NumberedHistory(History):
    def __init__(self, seed):
        super().__init__(seed)
        self.world.on_change = self.after_write

    def manifest(self, name):
        obj = super().manifest(name)
        if obj["kind"] == "HyperJob":
            obj["spec"]["plugins"] = {"env": []}
        return obj

    def after_write(self, uid, before, after):
        self.oracle.after_write(uid, before, after)
        children = after.children.values() if after else ()
        ranks = [child.seat for child in children if child.placed and child.seat]
        assert len({rank.index for rank in ranks}) == len(ranks)
        assert len({(rank.count, rank.world) for rank in ranks}) <= 1


@pytest.mark.parametrize("seed", range(int(os.environ.get("HYPERFED_SEEDS", "5"))))
def test_the_children_that_run_always_agree_on_their_numbers(seed):
    history = NumberedHistory(seed)
    for _ in range(60):
        history.step()
    history.heal()
    history.oracle.at_rest()
