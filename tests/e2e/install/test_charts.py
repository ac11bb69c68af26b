"""Tests the charts as an API server judges them. The federation's agents run from theirs."""

from functools import partial

import pytest

from tests.deploy.releases import Namespace, render, workloads
from tests.e2e.charted import AGENT
from tests.support import until

_JOINED = {"hubs": ["hub.example.com:7443", "[::1]:7443"], "joinToken": "token"}
_PLACED = {
    "nodeSelector": {"pool": "system"},
    "tolerations": [{"key": "system", "operator": "Exists"}],
    "imagePullSecrets": [{"name": "registry"}],
    "podAnnotations": {"a": "b"},
    "env": [{"name": "OTEL_SERVICE_NAME", "value": "west"}],
    "ports": {"metrics": 9090},
}
_OWN_ETCD = {"endpoints": ["https://etcd:2379"], "tlsSecret": "etcd"}
_TRAINERS = {"group": "example.com", "resource": "trainers"}
VARIANTS = {
    "agent": ("agent", _JOINED),
    "limited agent": (
        "agent",
        _JOINED
        | _PLACED
        | {"kind": "Deployment", "replicas": 1, "stateClaim": "state"}
        | {"allowNamespaces": ["default"], "allowKinds": ["tfjob", "secret"]},
    ),
    "hub": ("hub", {}),
    "hub apart": (
        "hub",
        _PLACED
        | {"apart": {"enabled": True}, "etcd": _OWN_ETCD, "ipv6": True}
        | {"service": {"type": "LoadBalancer"}, "address": "hub.example.com:7443"}
        | {
            "bridge": {
                "kinds": ["all"],
                "definedKinds": [_TRAINERS | {"kind": "Trainer"}],
                "namespaces": ["default"],
                "installCrds": False,
            }
        },
    ),
}


@pytest.fixture(scope="module")
def restricted(shared_federation):
    namespace = Namespace(shared_federation["west"].kubeconfig, "restricted").create()
    until(lambda: namespace.kubectl("get", "serviceaccounts", "-o", "name"))
    return namespace


@pytest.mark.parametrize(("chart", "values"), VARIANTS.values(), ids=VARIANTS)
def test_a_chart_applies_to_a_restricted_namespace_without_a_warning(restricted, chart, values):
    objects = render(chart, restricted.name, **values)
    pods = []
    for name, workload in workloads(objects).items():
        spec = workload["spec"]["template"]["spec"] | {"serviceAccountName": "default"}
        claims = workload["spec"].get("volumeClaimTemplates", ())
        spec["volumes"] = [*spec["volumes"], *(c["metadata"] | {"emptyDir": {}} for c in claims)]
        metadata = {"name": name, "namespace": restricted.name}
        pods.append({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
        for container in spec["containers"]:
            assert container["securityContext"]["readOnlyRootFilesystem"]
            assert container["resources"]["requests"].keys() == {"cpu", "memory"}
    # Pod Security only warns of a template, and refuses a pod.
    everything = {"apiVersion": "v1", "kind": "List", "items": objects + pods}
    done = restricted.kubectl_anywhere("apply", "--dry-run=server", "-f-", given=everything)
    assert done.count("created") == len(everything["items"])


def test_that_namespace_does_refuse_an_ordinary_pod(restricted):
    words = ("run", "plain", "--image=plain", "--dry-run=server")
    assert "violates PodSecurity" in restricted.kubectl(*words, status=1)


def test_the_agent_lacks_the_rights_that_it_does_not_use(restricted):
    allows = partial(Namespace(restricted.kubeconfig, "default").allows, f"{AGENT}:{AGENT}")
    assert allows("delete", "pods")
    assert allows("create", "pods")  # For dry runs.
    assert not allows("update", "pods")
    assert allows("create", "pods/exec")  # For workdirs, within a policy.
    assert not allows("create", "pods/attach")
    assert not allows("patch", "nodes")
    assert not allows("delete", "namespaces")
    assert not allows("create", "serviceaccounts/token")
    assert not allows("create", "rolebindings", "rbac.authorization.k8s.io")
    assert not allows("update", "leases", "coordination.k8s.io")
