"""Talks to a member cluster as its admin, and records every job and pod that it has ever had."""

import http.client
import json
import socket
import ssl
import subprocess
import threading
from base64 import b64decode
from contextlib import closing, contextmanager, suppress
from multiprocessing.connection import wait
from urllib.parse import urlsplit

import yaml

from hyperfed import marks
from hyperfed_sandbox.standin.node.kubelet import EXIT_CODE, RUN_SECONDS
from hyperfed_services.runtime.programs import find_programs
from tests.support import until

_ADMISSION = "admissionregistration.k8s.io/v1"
_JOB_LABELS = (
    "volcano.sh/job-name",
    "training.kubeflow.org/job-name",
    "jobset.sigs.k8s.io/jobset-name",
    "job-name",
)
_KINDS = {
    "Job": ("batch.volcano.sh/v1alpha1", "jobs", True),
    "TFJob": ("kubeflow.org/v1", "tfjobs", True),
    "PyTorchJob": ("kubeflow.org/v1", "pytorchjobs", True),
    "MPIJob": ("kubeflow.org/v1", "mpijobs", True),
    "TrainJob": ("trainer.kubeflow.org/v1alpha1", "trainjobs", True),
    "ClusterTrainingRuntime": ("trainer.kubeflow.org/v1alpha1", "clustertrainingruntimes", False),
    "BatchJob": ("batch/v1", "jobs", True),
    "ClusterQueue": ("kueue.x-k8s.io/v1beta2", "clusterqueues", False),
    "Workload": ("kueue.x-k8s.io/v1beta2", "workloads", True),
    "Trainer": ("example.com/v1", "trainers", True),
    "CustomResourceDefinition": ("apiextensions.k8s.io/v1", "customresourcedefinitions", False),
    "Pod": ("v1", "pods", True),
    "Service": ("v1", "services", True),
    "PersistentVolumeClaim": ("v1", "persistentvolumeclaims", True),
    "Deployment": ("apps/v1", "deployments", True),
    "ConfigMap": ("v1", "configmaps", True),
    "Secret": ("v1", "secrets", True),
    "ServiceAccount": ("v1", "serviceaccounts", True),
    "ResourceQuota": ("v1", "resourcequotas", True),
    "LimitRange": ("v1", "limitranges", True),
    "RuntimeClass": ("node.k8s.io/v1", "runtimeclasses", False),
    "Namespace": ("v1", "namespaces", False),
    "Node": ("v1", "nodes", False),
    "PodGroup": ("scheduling.volcano.sh/v1beta1", "podgroups", True),
    "Queue": ("scheduling.volcano.sh/v1beta1", "queues", False),
    "PriorityClass": ("scheduling.k8s.io/v1", "priorityclasses", False),
    "ValidatingAdmissionPolicy": (_ADMISSION, "validatingadmissionpolicies", False),
    "ValidatingAdmissionPolicyBinding": (_ADMISSION, "validatingadmissionpolicybindings", False),
}


def _path(kind, name="", namespace="default"):
    version, plural, namespaced = _KINDS[kind]
    root = "/api/v1" if version == "v1" else f"/apis/{version}"
    scope = f"/namespaces/{namespace}" if namespaced and namespace else ""
    return f"{root}{scope}/{plural}/{name}".rstrip("/")


def uid(obj):
    return obj["metadata"]["uid"]


def uids(objects):
    return {uid(obj) for obj in objects}


def names(objects):
    return sorted(obj["metadata"]["name"] for obj in objects)


def revision(obj):
    """All kinds of a sandbox member are in one etcd, so these order the writes across kinds."""
    return int(obj["metadata"]["resourceVersion"])


class Member:
    def __init__(self, name, kubeconfig, scratch):
        self.name, self.kubeconfig = name, kubeconfig
        config = yaml.safe_load(kubeconfig.read_text())
        cluster, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
        self._address = urlsplit(cluster["server"]).netloc
        authority = b64decode(cluster["certificate-authority-data"]).decode()
        self._tls = ssl.create_default_context(cadata=authority)
        identity = scratch / f"{name}.pem"
        identity.write_bytes(
            b64decode(user["client-certificate-data"]) + b64decode(user["client-key-data"])
        )
        self._tls.load_cert_chain(identity)
        self._created, self._idle = [], []
        served = (kind for kind in ("Job", "Pod") if self._call("GET", _path(kind), optional=True))
        self.history = {kind: History(self, kind) for kind in served}

    def close(self):
        for history in self.history.values():
            history.close()
        for connection in self._idle:
            connection.close()

    def connect(self, timeout=30):
        return http.client.HTTPSConnection(self._address, context=self._tls, timeout=timeout)

    def request(self, method, path, body=None):
        form = "application/merge-patch+json" if method == "PATCH" else "application/json"
        with self._connection() as connection:
            connection.request(method, path, body and json.dumps(body), {"Content-Type": form})
            response = connection.getresponse()
            text = response.read()
            # An API group that isn't served answers in plain text.
            return response.status, {} if text.startswith(b"404") else json.loads(text)

    @contextmanager
    def _connection(self):
        """Connections are reused, since a TLS handshake costs more than most requests."""
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self.connect()
        if connection.sock and wait([connection.sock], timeout=0):
            connection.close()  # The server has hung up. The next request connects again.
        try:
            yield connection
        except BaseException:
            connection.close()
            raise
        self._idle.append(connection)

    def _call(self, method, path, body=None, *, optional=False):
        status, answer = self.request(method, path, body)
        if optional and status == 404:
            return None
        assert status < 300, f"{self.name}: {method} {path}: {answer}"
        return answer

    def get(self, kind, name, namespace="default"):
        return self._call("GET", _path(kind, name, namespace), optional=True)

    def list(self, kind, namespace="default", *, label=""):
        query = f"?labelSelector={label}" if label else ""
        path = _path(kind, namespace=namespace) + query
        # A member may have no Volcano.
        return (self._call("GET", path, optional="volcano.sh" in path) or {"items": []})["items"]

    def create(self, obj):
        """`clear` removes it again."""
        kind, metadata = obj["kind"], obj["metadata"]
        namespace = metadata.get("namespace", "default")
        self._created.append((kind, metadata["name"], namespace))
        return self._call("POST", _path(kind, "", namespace), {"apiVersion": _KINDS[kind][0]} | obj)

    def patch(self, kind, name, patch, namespace="default"):
        return self._call("PATCH", _path(kind, name, namespace), patch, optional=True)

    def delete(self, kind, name, namespace="default", *, now=False):
        query = "?gracePeriodSeconds=0" if now else ""
        self._call("DELETE", _path(kind, name, namespace) + query, optional=True)

    def kubectl(self, *words):
        program = find_programs("kubectl")["kubectl"]
        cache = self.kubeconfig.parent / "kubectl-cache"
        command = [program, "--kubeconfig", self.kubeconfig, "--cache-dir", cache, *words]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def pods(self, job, namespace="default"):
        return [pod for pod in self.list("Pod", namespace) if owner(pod) == job]

    def annotate_pods(self, job, annotations, namespace="default"):
        pods = self.pods(job, namespace)
        assert pods, f"{job} has no pods in {self.name}"
        for name in names(pods):
            self.patch("Pod", name, {"metadata": {"annotations": annotations}}, namespace)

    def end(self, job, code=0, namespace="default"):
        self.annotate_pods(job, {RUN_SECONDS: "0", EXIT_CODE: str(code)}, namespace)

    def set_ready(self, node, ready):
        conditions = [{"type": "Ready", "status": str(ready)}]
        self._call("PATCH", _path("Node", node) + "/status", {"status": {"conditions": conditions}})

    def phase(self, job, namespace="default"):
        status = (self.get("Job", job, namespace) or {}).get("status", {})
        return status.get("state", {}).get("phase")

    def refuse(self, job, message):
        """Have admission reject a job of that name, and wait until it does."""
        self._deny(
            f"no-{job}", "batch.volcano.sh", "jobs", f"object.metadata.name != '{job}'", message
        )
        until(lambda: message in self._dry_run(job))

    def refuse_pods(self, message, unless="false"):
        """Have a policy, which speaks as a webhook does, reject pods. `unless` is in CEL."""
        self._deny("no-pods", "", "pods", unless, message)
        until(lambda: message in self._pod_refusal())

    def admit_pods(self):
        self.delete("ValidatingAdmissionPolicyBinding", "no-pods")
        until(lambda: not self._pod_refusal())

    def _pod_refusal(self):
        pod = {"metadata": {"name": "p"}, "spec": {"containers": [{"name": "c", "image": "i"}]}}
        return self.request("POST", _path("Pod") + "?dryRun=All", pod)[1].get("message", "")

    def _deny(self, name, group, resource, allowed, message):
        metadata = {"name": name}
        rule = {"apiGroups": [group], "apiVersions": ["*"], "resources": [resource]}
        policy = {
            "matchConstraints": {"resourceRules": [rule | {"operations": ["CREATE"]}]},
            "validations": [{"expression": allowed, "message": message}],
        }
        binding = {"policyName": metadata["name"], "validationActions": ["Deny"]}
        self.create({"kind": "ValidatingAdmissionPolicy", "metadata": metadata, "spec": policy})
        self.create(
            {"kind": "ValidatingAdmissionPolicyBinding", "metadata": metadata, "spec": binding}
        )

    def admit(self, job):
        self.delete("ValidatingAdmissionPolicyBinding", f"no-{job}")

    def _dry_run(self, name):
        pod = {"spec": {"containers": [{"name": "main", "image": "probe"}]}}
        job = {"apiVersion": _KINDS["Job"][0], "kind": "Job", "metadata": {"name": name}}
        job["spec"] = {"tasks": [{"name": "main", "replicas": 1, "template": pod}]}
        return self.request("POST", _path("Job") + "?dryRun=All", job)[1].get("message", "")

    def clear(self):
        """Remove what a test made here, and every job and its pods."""
        while self._created:
            if (made := self._created.pop())[:2] == ("ValidatingAdmissionPolicyBinding", "no-pods"):
                self.admit_pods()  # The API server takes a moment, and the next test needs pods.
            self.delete(*made, now=True)

        def empty():
            left = [("Job", job) for job in self.list("Job", "")]
            left += [("Pod", pod) for pod in self.list("Pod", "") if owner(pod)]
            for kind, obj in left:
                self.delete(kind, obj["metadata"]["name"], obj["metadata"]["namespace"], now=True)
            return not left

        until(empty)


def owner(pod):
    """The name of the job that a pod belongs to."""
    labels = pod["metadata"].get("labels", {})
    return next((labels[key] for key in _JOB_LABELS if key in labels), None)


def attempt(job):
    return int(job["metadata"]["annotations"][marks.ATTEMPT])


class History:
    """Watches one kind, across restarts of the API server, and keeps each UID as first seen."""

    def __init__(self, member, kind):
        self._member, self._kind = member, kind
        self._path = _path(kind, namespace="")
        self._first, self._phases = {}, {}
        self._version = member.request("GET", self._path)[1]["metadata"]["resourceVersion"]
        self._before = uids(member.list(kind, ""))
        self._closed, self._socket = threading.Event(), None
        threading.Thread(target=self._run, daemon=True).start()

    def all(self):
        """Every object since `forget`, oldest first, once the watch has caught up."""
        now = uids(self._member.list(self._kind, "")) - self._before
        until(lambda: now <= self._first.copy().keys())
        return [obj for key, obj in self._first.copy().items() if key not in self._before]

    def reached(self, job, phase):
        """The revision at which a VCJob first had that phase. Members share their etcd."""
        return until(lambda: self._phases.get((uid(job), phase)))

    def forget(self):
        self._before |= uids(self.all())

    def close(self):
        self._closed.set()
        with suppress(OSError, AttributeError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _run(self):
        while not self._closed.wait(0.05):
            with suppress(OSError, http.client.HTTPException, json.JSONDecodeError):
                self._watch()

    def _watch(self):
        with closing(self._member.connect(timeout=None)) as connection:
            connection.request("GET", f"{self._path}?watch=1&resourceVersion={self._version}")
            self._socket = connection.sock
            response = connection.getresponse()
            for line in response if response.status == 200 else ():
                event = json.loads(line)
                if event["type"] == "ERROR":
                    return self._expired() if event["object"]["code"] == 410 else None
                obj = event["object"]
                self._first.setdefault(uid(obj), obj)
                if phase := obj.get("status", {}).get("state", {}).get("phase"):
                    self._phases.setdefault((uid(obj), phase), revision(obj))
                self._version = obj["metadata"]["resourceVersion"]
        return None

    def _expired(self):
        # Only a watch that was idle for minutes is this far behind, so a new list misses nothing.
        status, listing = self._member.request("GET", self._path)
        if status == 200:
            for obj in listing["items"]:
                self._first.setdefault(uid(obj), obj)
            self._version = listing["metadata"]["resourceVersion"]
