"""What an agent says it can do. The hub asks nothing of an older one that it would ignore."""

CLAIMS = "claims"
"""It creates an order's volume claims, and deletes one on a tombstone."""

GATES = "gates"
"""It lifts the hub's scheduling gate from pods, up to an order's limits."""

PROGRESS = "progress"
"""It tells a new batch Job what earlier attempts have finished."""

NETWORK_POLICIES = "network-policies"
"""It keeps an order's NetworkPolicy, and reports the addresses of pods."""

ALL = frozenset({NETWORK_POLICIES, CLAIMS, GATES, PROGRESS})
