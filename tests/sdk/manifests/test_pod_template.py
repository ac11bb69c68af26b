"""Tests Kubernetes' rules for pods, and hyperfed's own handling of accelerators."""

import pytest

from hyperfed.manifests import check
from hyperfed.pods import PREFERRED, REQUIRED
from tests.sdk.manifests.builders import GPU, container, fault, task, vcjob, warnings


def pod(**fields):
    return vcjob(task(pod=fields))


def main(**fields):
    return pod(containers=[container(**fields)], volumes=[{"name": "data"}])


def node_term(**term):
    return pod(affinity={"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [term]}}})


def resources_of(job):
    return check(job)[0]["spec"]["tasks"][0]["template"]["spec"]["containers"][0]["resources"]


MOUNT = {"name": "data", "mountPath": "/data"}
REFUSED = [
    (pod(containers=None), "spec.containers: is required"),
    (pod(containers=[]), "containers: must not be empty"),
    (pod(containers=container()), "must be a list, not a mapping (start each item with a dash)"),
    (pod(initContainers=[container()]), "'main' is used twice"),
    (pod(initContainers=[container(name="a", lifecycle={})]), "needs restartPolicy: Always"),
    (pod(restartPolicy="never"), "did you mean Never?"),
    (pod(hostNetwork="true"), "must be a boolean"),
    (pod(serviceAccountName="A"), "serviceAccountName: 'A' may have only"),
    (pod(nodeSelector={"gpu": True}), "YAML reads y, n"),
    (pod(nodeSelector={"gpu": "a b"}), "nodeSelector.gpu: 'a b' may have only"),
    (pod(tolerations=[{"value": "a"}]), "must be Exists when there is no key"),
    (pod(tolerations=[{"key": "a", "operator": "Exists", "value": "b"}]), "takes no value"),
    (pod(tolerations=[{"key": "a", "tolerationSeconds": 1}]), "needs effect: NoExecute"),
    (pod(volumes=[{"name": "a"}, {"name": "a"}]), "'a' is used twice"),
    (pod(volumes=[{"name": "a", "configMap": {}}]), "configMap.name: is required"),
    (pod(volumes=[{"name": "a", "emptyDir": {}, "hostPath": {"path": "/"}}]), "one source"),
    (pod(volumes=[{"name": "a", "downwardAPI": {"defaultMode": 644}}]), "like 0644"),
    (pod(dnsPolicy="None"), "needs dnsConfig.nameservers"),
    (pod(dnsConfig={"nameservers": ["dns.example"]}), "must be an IP address"),
    (pod(securityContext={"runAsUser": 2**31}), "is too large"),
    (node_term(matchExpressions=[{"key": "a", "operator": "In", "values": ["b c"]}]), "values[0]"),
    (pod(activeDeadlineSeconds=0), "at least 1"),
    (pod(resources={"limits": {GPU: 1}}), "ask for any other in a container"),
    (pod(affinity={"nodeAffinity": {PREFERRED: [{"weight": 0, "preference": {}}]}}), "1 to 100"),
    (pod(affinity={"podAntiAffinity": {REQUIRED: [{}]}}), "topologyKey: is required"),
    (node_term(matchExpressions=[{"key": "a", "operator": "in"}]), "did you mean In?"),
    (node_term(matchExpressions=[{"key": "a", "operator": "In"}]), "at least one value"),
    (node_term(matchFields=[{"key": "a", "operator": "In", "values": ["b"]}]), "metadata.name"),
    (main(name="Main"), "containers[0].name: 'Main' may have only"),
    (main(image=None), "image: is required"),
    (main(command=["sleep", 5]), "command[1]: must be a string"),
    (main(args=[None]), "args[0]: must be a string, not null"),
    (main(env=[{"name": "A", "value": 1}]), "value: must be a string"),
    (main(env=[{"name": "A=1"}]), "without '='"),
    (main(env=[{"name": "A", "valueFrom": {}}]), "exactly one source"),
    (main(env=[{"name": "A", "valueFrom": {"fieldRef": {"fieldPath": "x"}}}]), "can't go into"),
    (main(envFrom=[{}]), "exactly one of configMapRef and secretRef"),
    (main(ports=[{"containerPort": 70000}]), "from 1 to 65535"),
    (main(ports=[{"containerPort": 1, "name": "a-very-long-port-name"}]), "at most 15"),
    (main(ports=[{"containerPort": p, "hostPort": 9} for p in (1, 2)]), "is used twice"),
    (main(livenessProbe={}), "exactly one action"),
    (main(volumeMounts=[MOUNT | {"name": "date"}]), "no volume 'date' (did you mean data?)"),
    (main(volumeMounts=[MOUNT, MOUNT]), "'/data' is used twice"),
    (main(volumeMounts=[MOUNT | {"subPath": "../a"}]), "relative path"),
    (main(resources={"limits": {"memory": "1GB"}}), "'1GB' is not a quantity"),
    (main(resources={"limits": {"cpu": -1}}), "must not be negative"),
    (main(resources={"limits": {"gpu": 1}}), "needs a domain prefix"),
    (main(resources={"limits": {"memroy": 1}}), "did you mean memory?"),
    (main(resources={"limits": {GPU: "500m"}}), "must be a whole number"),
    (main(resources={"limits": {"cpu": 1}, "requests": {"cpu": 2}}), "above the limit of 1"),
    (main(resources={"limits": {GPU: 2}, "requests": {GPU: 1}}), "must equal the limit of 2"),
    (main(resources={"requests": {"hugepages-2Mi": "2Mi"}}), "needs an equal limit"),
    (main(resources={"limits": None, GPU: 1}), "is this indented too little?"),
]


@pytest.mark.parametrize(("job", "expected"), REFUSED, ids=[text for _, text in REFUSED])
def test_refused(job, expected):
    assert expected in fault(job)


@pytest.mark.parametrize(
    ("job", "hint"),
    [
        (pod(nodeSelecter={}), "did you mean nodeSelector?"),
        (main(limits={}), "a field of resources; is this indented too little?"),
        (main(tolerations=[]), "is this indented too much?"),
        (pod(replicas=2), "is this indented too much?"),
    ],
)
def test_an_unknown_key_is_a_warning_with_a_hint(job, hint):
    [warning] = warnings(job)
    assert hint in warning


def test_an_unknown_key_is_kept():
    spec = check(pod(future={"a": [1]}))[0]["spec"]["tasks"][0]["template"]["spec"]
    assert spec["future"] == {"a": [1]}


@pytest.mark.parametrize(("side", "warned"), [("requests", 1), ("limits", 0)])
def test_an_accelerator_gets_both_a_request_and_a_limit(side, warned):
    job = main(resources={side: {GPU: 8, "cpu": 1}})
    assert resources_of(job) == {"requests": {GPU: 8}, "limits": {GPU: 8}, side: {GPU: 8, "cpu": 1}}
    assert len(warnings(job)) == warned


def test_a_decimal_quantity_becomes_a_string():
    assert resources_of(main(resources={"limits": {"cpu": 0.5}})) == {"limits": {"cpu": "0.5"}}


@pytest.mark.parametrize("key", ["priorityClass", "runtimeClass", "scheduler"])
def test_a_key_that_only_lacks_its_name_is_refused(key):
    assert f"did you mean {key}Name?" in str(fault(pod(**{key: "a"})))
