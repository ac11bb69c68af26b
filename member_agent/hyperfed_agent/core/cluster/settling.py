"""Recognises a refusal that only means that admission hasn't seen a new dependency yet.

Admission reads from caches, which may lag behind the agent's watch. A new Namespace also lacks its
`default` ServiceAccount until a controller has made it.
"""

from hyperfed.kinds.trainjob.runtimes import RUNTIME_KINDS
from hyperfed_agent.core.model import Ref
from hyperfed_agent.core.resources import NAMESPACE, PRIORITY_CLASS, QUEUE, SERVICE_ACCOUNT

SECONDS = 10
"""For how long after a dependency's creation such a refusal is treated as temporary."""


def is_about(ref: Ref, message: str) -> bool:
    """Whether a message from Kubernetes' admission or from a webhook says `ref` is missing."""
    if ref.type == QUEUE:
        return "queue" in message and ref.name in message
    if ref.kind in RUNTIME_KINDS:
        return "must be created before the TrainJob" in message
    phrases = {
        PRIORITY_CLASS: (f"no PriorityClass with name {ref.name}",),
        SERVICE_ACCOUNT: (f"looking up service account {ref.namespace}/{ref.name}",),
        NAMESPACE: (
            f"looking up service account {ref.name}/default",
            f'namespaces "{ref.name}" not found',
        ),
    }
    return any(phrase in message for phrase in phrases.get(ref.type, ()))
