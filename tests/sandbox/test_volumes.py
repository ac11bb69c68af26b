from tests.sandbox.builders import vcjob
from tests.sandbox.cluster import Cluster

CLAIM = "PersistentVolumeClaim"


def mounted(cluster):
    return {
        (volume["persistentVolumeClaim"]["claimName"], mount["mountPath"])
        for pod in cluster.pods.values()
        for volume in pod["spec"]["volumes"]
        for mount in pod["spec"]["containers"][0]["volumeMounts"]
        if mount["name"] == volume["name"]
    }


def test_a_described_claim_is_made_for_the_job_which_owns_it():
    spec = {"accessModes": ["ReadWriteOnce"]}
    cluster = Cluster().submit(vcjob(volumes=[{"mountPath": "/data", "volumeClaim": spec}]))
    [(name, claim)] = cluster.objects[CLAIM].items()
    assert (claim["spec"], mounted(cluster)) == (spec, {(name, "/data")})
    assert claim["metadata"]["ownerReferences"][0]["uid"] == cluster.job["metadata"]["uid"]
    assert cluster.job["spec"]["volumes"][0]["volumeClaimName"] == name


def test_a_job_waits_for_a_claim_that_it_names():
    cluster = Cluster().submit(vcjob(volumes=[{"mountPath": "/data", "volumeClaimName": "mine"}]))
    assert (cluster.phases, cluster.pods, cluster.notices[-1][0]) == (["Pending"], {}, "PVCError")
    cluster.add(CLAIM, {"metadata": {"name": "mine"}})
    assert (cluster.run().phases[-1], mounted(cluster)) == ("Running", {("mine", "/data")})
