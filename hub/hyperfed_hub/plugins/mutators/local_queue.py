"""Chooses the LocalQueue of a child in each cluster whose Kueue manages the child's kind."""

from typing import NamedTuple

from hyperfed import marks
from hyperfed.kinds.paths import with_entries
from hyperfed.kinds.template import Template
from hyperfed.kueue.children import PRIORITY_LABEL, QUEUE_LABEL, Submission
from hyperfed.kueue.integrations import INTEGRATIONS
from hyperfed.registry import RAYJOB
from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.model.changelog import EventKind
from hyperfed_hub.model.text import listed
from hyperfed_hub.plugins.interface import MutationError, Mutator
from hyperfed_hub.policy.catalog import Catalog

_MANAGED = frozenset(INTEGRATIONS.values())
_DEFAULT = "default"


class _Key(NamedTuple):
    namespace: str
    api_kind: str
    label: str
    hub_queue: str
    priority_class: str


_Choice = Submission | str
"""A string is why the cluster can't take the child. An empty one leaves Kueue out."""


class UseLocalQueue(Mutator[_Key, _Choice]):
    retry_on = frozenset({EventKind.KUEUE})
    changes_charge = False

    def key(self, template: Template) -> _Key | None:
        # Kueue skips a RayJob that runs on a RayCluster of others.
        borrows = template.kind is RAYJOB and template.spec.get("clusterSelector")
        if borrows or template.api_kind not in _MANAGED:
            return None
        label, priority = (template.labels.get(key, "") for key in (QUEUE_LABEL, PRIORITY_LABEL))
        return _Key(template.namespace, template.api_kind, label, template.queue, priority)

    def read(self, key: _Key, cluster: ClusterInfo, catalog: Catalog) -> _Choice:
        setup = cluster.kueue and cluster.kueue.setup
        if not (setup and setup.manages(key.namespace, key.api_kind)):
            return ""
        if setup.trouble:
            return f"runs Kueue, but {setup.trouble}"
        if not (key.label or setup.cluster_queues):
            return ""  # Only Kueue's CRDs may be there, and it leaves a job with no label alone.
        queues = setup.local_queues.get(key.namespace, {})
        wanted = [name for name in (key.label, key.hub_queue, _DEFAULT) if name]
        only = queues if len(queues) == 1 and not key.label else ()
        if name := next((name for name in (*wanted, *only) if name in queues), ""):
            known = key.priority_class in setup.priority_classes
            return Submission(name, key.priority_class if known else "")
        lack = f"runs Kueue, and has no LocalQueue {' or '.join(dict.fromkeys(wanted))}"
        if not queues:
            return f"{lack} in namespace {key.namespace}; create one there"
        return (
            f"{lack} in namespace {key.namespace}, only {listed(queues)}; "
            f"name one with the label {QUEUE_LABEL}"
        )

    def mutate(self, template: Template, value: _Choice) -> Template:
        if isinstance(value, Submission):
            mark = {marks.KUEUE: value.mark}
            return Template(with_entries(template.manifest, ("metadata", "annotations"), mark))
        if value:
            raise MutationError(value)
        return template
