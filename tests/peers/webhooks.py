"""Sends a member's requests to the real webhooks that their installers turn on."""

from base64 import b64encode

_JOBS = ("batch.volcano.sh", "v1alpha1", "jobs")
_QUEUES = ("scheduling.volcano.sh", "v1beta1", "queues")
_POD_GROUPS = ("scheduling.volcano.sh", "v1beta1", "podgroups")
VOLCANO = {
    "/jobs/mutate": (_JOBS, ["CREATE"]),
    "/jobs/validate": (_JOBS, ["CREATE", "UPDATE"]),
    "/queues/mutate": (_QUEUES, ["CREATE"]),
    "/queues/validate": (_QUEUES, ["CREATE", "UPDATE", "DELETE"]),
    "/podgroups/validate": (_POD_GROUPS, ["CREATE"]),
}
KUBEFLOW = {
    f"/validate-kubeflow-org-v1-{kind}": (("kubeflow.org", "v1", f"{kind}s"), ["CREATE", "UPDATE"])
    for kind in ("tfjob", "pytorchjob")
}


def volcano(port, authority):
    # The webhook manager waits for configurations of these names before it serves.
    return [
        _configuration(f"volcano-admission-service{path.replace('/', '-')}", path, port, authority)
        for path in VOLCANO
    ]


def kubeflow(port, authority):
    # The operator writes an authority of its own into the configuration of this name, and its
    # certificate isn't for 127.0.0.1. So that one stays empty, and it serves a certificate of ours.
    empty = {
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "ValidatingWebhookConfiguration",
        "metadata": {"name": "validator.training-operator.kubeflow.org"},
    }
    return [empty, *(_configuration(path[1:], path, port, authority) for path in KUBEFLOW)]


def _configuration(name, path, port, authority):
    (group, version, plural), operations = (VOLCANO | KUBEFLOW)[path]
    rule = {"apiGroups": [group], "apiVersions": [version], "resources": [plural]}
    hook = {
        "name": f"{plural}.{group}",
        "clientConfig": {
            "url": f"https://127.0.0.1:{port}{path}",
            "caBundle": b64encode(authority.read_bytes()).decode(),
        },
        "rules": [rule | {"operations": operations}],
        "admissionReviewVersions": ["v1"],
        "sideEffects": "NoneOnDryRun",
        "timeoutSeconds": 25,
    }
    return {
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": f"{'Mutating' if path.endswith('mutate') else 'Validating'}WebhookConfiguration",
        "metadata": {"name": name},
        "webhooks": [hook],
    }
