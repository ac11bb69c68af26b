"""Names the optional features that an agent announces.

The hub doesn't ask an agent for a feature that it lacks, since the agent would ignore the request.
"""

CLAIMS = "claims"
"""The agent creates an assignment's volume claims, and deletes one on a tombstone."""

GATES = "gates"
"""The agent lifts the hub's scheduling gate from pods, up to an assignment's limits."""

PROGRESS = "progress"
"""The agent tells a new batch Job what earlier attempts have finished."""

NETWORK_POLICIES = "network-policies"
"""The agent maintains an assignment's NetworkPolicy, and reports the addresses of pods."""

OPTIONAL_DEPENDENCIES = "optional-dependencies"
"""The agent says which of the registry's optional dependencies it can create."""

PARTITIONS = "partitions"
"""The agent gives the pods of each partition the node affinity of its domain."""

APPS = "apps"
"""The agent reads Deployments and StatefulSets without a definition."""

WORKDIR = "workdir"
"""The agent streams a job's bundle into its pods, if it also has `POD_EXEC`."""

POD_EXEC = "pod-exec"
"""The agent's account has the right to `pods/exec`."""

ALL = frozenset(
    {APPS, PARTITIONS, OPTIONAL_DEPENDENCIES, NETWORK_POLICIES, CLAIMS, GATES, PROGRESS}
    | {WORKDIR, POD_EXEC}
)
