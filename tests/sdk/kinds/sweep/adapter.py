"""Reads the Sweep: a number of identical trial pods."""

from hyperfed.kinds.adapter import KindAdapter
from hyperfed.kinds.components import part_in, pods, root
from hyperfed.kinds.parts import Scale
from hyperfed.kinds.phases import State, by_condition, status_of


class SweepAdapter(KindAdapter):
    operator = "the sweep operator"
    success_condition = "Done"

    def schema(self):
        from tests.sdk.kinds.sweep.validation import SCHEMA

        return SCHEMA

    def components(self, obj):
        trials = part_in(obj, "trial", Scale.of(obj["spec"]["trials"]), "spec", "template")
        return root(obj, [pods(trials)])

    def state(self, obj):
        return by_condition(status_of(obj), Done="Completed", Started="Running") or State()
