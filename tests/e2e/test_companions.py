"""Services, claims, Deployments and StatefulSets, judged by what the member clusters hold."""

import pytest

from hyperfed import marks
from tests.e2e.builders import batch_job, manifest, pod_template, tuned
from tests.e2e.member import uid, uids
from tests.support import until

CLAIM = "PersistentVolumeClaim"
STORAGE = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}


@pytest.fixture
def fed(fed):
    yield fed
    for kind in ("deployment", "statefulset", "service", "pvc"):
        for obj in fed.hub.list(kind):
            fed.hub.delete(obj)


def service(name, selector, **spec):
    return manifest("v1", "Service", name, spec={"selector": selector, **spec})


def serving(name, kind="Deployment", image="example.com/serve:1", **spec):
    template = pod_template()
    template["metadata"]["labels"] = {"app": name}
    template["spec"]["containers"][0]["image"] = image
    spec = {"selector": {"matchLabels": {"app": name}}, "template": template, **spec}
    return manifest("apps/v1", kind, name, spec=spec)


def home(fed, job, pods=None):
    [cluster] = fed.running(job, pods).values()
    return fed[cluster]


def test_a_job_runs_with_its_service_and_its_claim(fed):
    volume = {"name": "scratch", "persistentVolumeClaim": {"claimName": "scratch"}}
    template = pod_template(8, restartPolicy="Never", subdomain="peers", volumes=[volume])
    peers = service("peers", {"job-name": "peers"}, clusterIP="None")
    job = fed.apply(
        peers, manifest("v1", CLAIM, "scratch", spec=STORAGE), batch_job("peers", template)
    )
    member = home(fed, job)
    assert fed.holders("Service", "peers") == fed.holders(CLAIM, "scratch") == {member.name}
    [pod], selector = member.pods("peers"), member.get("Service", "peers")["spec"]["selector"]
    assert selector.items() <= pod["metadata"]["labels"].items()
    assert marks.MANAGED in selector

    until(lambda: member.name in fed.cli("get", "pvc").stdout)
    fed.hub.delete(job)
    until(lambda: not fed.holders("Service", "peers"))
    assert fed.holders(CLAIM, "scratch") == {member.name}
    fed.cli("delete", "pvc", "scratch")
    until(lambda: not fed.holders(CLAIM, "scratch"))


@pytest.mark.variant
def test_a_deployment_scales_and_rolls_out_in_place_behind_a_late_service(fed):
    member = home(fed, web := fed.apply(serving("web")))
    first, made = uids(member.list("Pod", label="app=web")), uid(member.get("Deployment", "web"))
    fed.apply(service("web", {"app": "web"}, ports=[{"port": 80}]))
    address = until(lambda: member.get("Service", "web"))["spec"]["clusterIP"]

    fed.apply(serving("web", replicas=2), service("web", {"app": "web"}, ports=[{"port": 81}]))
    fed.running(web, 2)
    assert first < uids(member.list("Pod", label="app=web"))
    until(lambda: [p["port"] for p in member.get("Service", "web")["spec"]["ports"]] == [81])
    assert member.get("Service", "web")["spec"]["clusterIP"] == address

    def images():
        return [
            pod["spec"]["containers"][0]["image"] for pod in member.list("Pod", label="app=web")
        ]

    fed.apply(serving("web", replicas=2, image="example.com/serve:2"))
    until(lambda: images() == ["example.com/serve:2"] * 2)
    fed.running(web, 2)
    assert uid(member.get("Deployment", "web")) == made

    template = pod_template(restartPolicy="Never")
    template["spec"]["containers"][0]["args"] = ["--server=web:81"]
    said = fed.cli("apply", "--dry-run", given=[batch_job("client", template)]).stderr
    assert "same-cluster-as: deployment/web" in said
    client = fed.apply(tuned(batch_job("client", template), same_cluster_as="deploy/web"))
    assert home(fed, client) is member
    fed.cli("delete", "service", "web")
    until(lambda: not member.get("Service", "web"))


@pytest.mark.long
def test_a_stateful_set_finds_its_claims_again(fed):
    claims = [{"metadata": {"name": "data"}, "spec": STORAGE}]
    store = serving("store", "StatefulSet", replicas=2, volumeClaimTemplates=claims)
    member = home(fed, stored := fed.apply(tuned(store, cluster_names="west")), 2)
    before = uid(member.get(CLAIM, "data-store-1"))
    fed.hub.delete(stored)
    until(lambda: not member.list("Pod", label="app=store"))
    store["metadata"].pop("annotations", None)
    assert home(fed, fed.apply(store), 2) is member
    assert uid(member.get(CLAIM, "data-store-1")) == before
