"""The labels and annotations by which an agent knows the objects that it created."""

MANAGED = "hyperfed.io/managed"
"""Label, "true" on everything that hyperfed creates in a member."""

CLUSTER = "hyperfed.io/cluster"
"""Annotation: the cluster that the object was made for."""

OBJECT = "hyperfed.io/object"
"""Annotation: "namespace/name" as created, which tells the original from a user's copy."""

WORKLOAD_UID = "hyperfed.io/workload-uid"
CHILD = "hyperfed.io/child"
ATTEMPT = "hyperfed.io/attempt"
"""Annotations on a child: the three parts of its attempt's id."""

REVISION = "hyperfed.io/revision"
"""Annotation on a child: how many in-place edits it has taken."""

NEEDS = "hyperfed.io/needs"
"""Annotation on a child: its dependencies, as "Kind/name" joined by commas."""

FENCE = "hyperfed.io/fence-seconds"
"""Annotation on a child: how long it may run on after the agent's lease was last renewed."""

HASH = "hyperfed.io/hash"
"""Annotation on a dependency: a digest of its content."""

ALL = (MANAGED, CLUSTER, OBJECT, WORKLOAD_UID, CHILD, ATTEMPT, REVISION, NEEDS, FENCE, HASH)
