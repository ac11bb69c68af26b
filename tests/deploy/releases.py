"""Runs real helm and kubectl against a real API server."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

import yaml

from hyperfed_services.runtime.programs import find_programs
from tests.support import ROOT

CHARTS = ROOT / "deploy"
_RESTRICTED = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
_WORKLOADS = ("DaemonSet", "Deployment", "StatefulSet", "Job")


def run(program, *words, given=None, status=0):
    """A command that succeeds must also not warn. Gives its output, or else its complaint."""
    command = [find_programs(program)[program], *map(str, words)]
    text = given if given is None else json.dumps(given)
    done = subprocess.run(
        command, input=text, capture_output=True, text=True, timeout=200, cwd=ROOT
    )
    assert (done.returncode, "" if status else done.stderr) == (status, ""), done
    return done.stderr if status else done.stdout


def render(chart, namespace="hyperfed", **values):
    text = run("helm", "template", chart, CHARTS / chart, "-n", namespace, "-f", "-", given=values)
    return [obj for obj in yaml.safe_load_all(text) if obj]


def workloads(objects):
    return {obj["metadata"]["name"]: obj for obj in objects if obj["kind"] in _WORKLOADS}


@dataclass
class Namespace:
    """One that enforces the `restricted` level of Pod Security."""

    kubeconfig: Path
    name: str

    def create(self):
        metadata = {"name": self.name, "labels": _RESTRICTED}
        obj = {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}
        self.kubectl("create", "-f", "-", given=obj)
        return self

    def kubectl(self, *words, **options):
        return self.kubectl_anywhere("-n", self.name, *words, **options)

    def kubectl_anywhere(self, *words, **options):
        cache = self.kubeconfig.parent / "kubectl-cache"
        place = ("--kubeconfig", self.kubeconfig, "--cache-dir", cache)
        return run("kubectl", *place, *words, **options)

    def allows(self, account, verb, resource, group=""):
        """`account` is NAMESPACE:NAME, and `resource` may name a subresource."""
        deed = dict(zip(("resource", "subresource"), resource.split("/"), strict=False))
        deed |= {"verb": verb, "group": group, "namespace": self.name}
        spec = {"user": f"system:serviceaccount:{account}", "resourceAttributes": deed}
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        answer = self.kubectl("create", "--raw", path, "-f-", given={"spec": spec})
        return json.loads(answer)["status"]["allowed"]

    def helm(self, *words, **options):
        return run("helm", "--kubeconfig", self.kubeconfig, "-n", self.name, *words, **options)

    def install(self, chart, *flags, **values):
        name = {"hub": "hyperfed", "agent": "hyperfed-agent"}[chart]
        return self.helm("upgrade", "-i", name, CHARTS / chart, *flags, "-f", "-", given=values)

    def objects(self):
        """What its pods are made from."""
        kinds = ",".join((*_WORKLOADS[:-1], "jobs.batch", "Secret"))
        return json.loads(self.kubectl("get", kinds, "-o", "json"))["items"]
