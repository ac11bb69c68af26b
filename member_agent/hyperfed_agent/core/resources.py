"""Lists the kinds of object, other than workloads, that the agent reads or writes."""

from hyperfed.registry import OPTIONAL_DEPENDENCIES
from hyperfed_agent.core.model import Ref

NODE = Ref("v1", "Node")
POD = Ref("v1", "Pod")
EVENT = Ref("v1", "Event")
NAMESPACE = Ref("v1", "Namespace")
RESOURCE_QUOTA = Ref("v1", "ResourceQuota")
CLAIM = Ref("v1", "PersistentVolumeClaim")
CONFIG_MAP = Ref("v1", "ConfigMap")
SERVICE = Ref("v1", "Service")
SECRET = Ref("v1", "Secret")
SERVICE_ACCOUNT = Ref("v1", "ServiceAccount")
NETWORK_POLICY = Ref("networking.k8s.io/v1", "NetworkPolicy")
PRIORITY_CLASS = Ref("scheduling.k8s.io/v1", "PriorityClass")
QUEUE = Ref("scheduling.volcano.sh/v1beta1", "Queue")
POD_GROUP = Ref("scheduling.volcano.sh/v1beta1", "PodGroup")
PLUGINS_POD_GROUP = Ref("scheduling.x-k8s.io/v1alpha1", "PodGroup")
LEGACY_PLUGINS_POD_GROUP = Ref("scheduling.sigs.k8s.io/v1alpha1", "PodGroup")
POD_GROUPS = (POD_GROUP, PLUGINS_POD_GROUP, LEGACY_PLUGINS_POD_GROUP)

FIXTURES = (NAMESPACE, QUEUE, PRIORITY_CLASS, CLAIM)
"""Kinds whose objects are all watched, and reported to the hub."""

PRIVATE = (CONFIG_MAP, SECRET, SERVICE_ACCOUNT)
"""Kinds whose objects are watched only if hyperfed created them."""

OPTIONAL = {Ref(kind.api_version, kind.name): kind for kind in OPTIONAL_DEPENDENCIES.values()}
"""Dependencies that a member may lack, with their entries in the registry."""

SHARED = (NAMESPACE, QUEUE, PRIORITY_CLASS)
"""Dependencies whose content is up to the member's owner, so that any of that name will do."""

DEPENDENCIES = {kind.kind: kind for kind in (*SHARED, *PRIVATE, *OPTIONAL)}


def is_namespaced(dependency: Ref) -> bool:
    return OPTIONAL[dependency].namespaced if dependency in OPTIONAL else dependency in PRIVATE
