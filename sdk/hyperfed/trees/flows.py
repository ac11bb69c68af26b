"""Builds the tree of a flow: one node for each step, in an order in which they can run."""

from collections.abc import Mapping
from dataclasses import replace

from hyperfed.errors import InvalidError
from hyperfed.flows import Flow, Step, read_flow, render_step
from hyperfed.flows.review import Templates
from hyperfed.jsontypes import Json
from hyperfed.kinds.defined.statuses import word_for
from hyperfed.trees.building import build_tree
from hyperfed.trees.node import Node, Totals


def flow_tree(obj: Json, templates: Templates, live: Mapping[str, Node] | None = None) -> Node:
    """Return the tree. Steps come from `live` if they have a workload, or else from templates."""
    flow, status = read_flow(obj), obj.get("status", {})
    told = {step["name"]: step for step in status.get("steps", ())}
    children = []
    for name in flow.order:
        step, state = flow.steps[name], told.get(name, {})
        node = (live or {}).get(name) or _planned(flow, step, templates)
        children.append(
            replace(
                node,
                name=name,
                namespace="",
                status=_words(state),
                cluster=",".join(state.get("clusters", ())),
                note=state.get("message") or node.note,
                after=step.after,
                duration_seconds=state.get("durationSeconds"),
                retries=state.get("retries"),
            )
        )
    first = [name for name, step in flow.steps.items() if not step.targets]
    following = status.get("next", ()) if status else first
    notes = [
        status.get("message") or status.get("waiting", {}).get("message"),
        f"next: {', '.join(following[:10])}{', ...' * (len(following) > 10)}" if following else "",
    ]
    return Node(
        flow.name,
        obj["kind"],
        Totals.sum(child.totals for child in children),
        children,
        namespace=flow.namespace,
        status=_words(status),
        note="; ".join(filter(None, notes)),
    )


def _words(status: Json) -> tuple[str, ...]:
    phase = status.get("phase")
    return () if not phase else (phase if phase in ("Waiting", "Skipped") else word_for(phase),)


def _planned(flow: Flow, step: Step, templates: Templates) -> Node:
    unknown = Totals(max=None, unknown=True)
    if not (template := templates.get((flow.namespace, step.template))):
        return Node(step.name, totals=unknown, note=f"needs the template {step.template}")
    try:
        return build_tree(render_step(flow, step, template))
    except InvalidError as error:
        return Node(step.name, totals=unknown, note=str(error.problems[0]))
