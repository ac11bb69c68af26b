"""Reaches the control cluster with real kubectl, as its users do."""

import json
import subprocess
from contextlib import contextmanager

import psutil

from hyperfed_services.bridge.objects import MARK
from hyperfed_services.runtime.processes import spawn
from hyperfed_services.runtime.programs import find_programs
from tests.support import until

_USED = ("hj", "vcjob", "tfjob", "jobs.batch", "jf", "jt", "queue", "pp", "configmap", "secret")


def condition(obj, name):
    found = obj.get("status", {}).get("conditions", ())
    return next((entry for entry in found if entry["type"] == name), {})


class Kubectl:
    def __init__(self, fed):
        self._fed, kubeconfig = fed, fed.box.kubeconfig("control")
        program, cache = find_programs("kubectl")["kubectl"], kubeconfig.parent / "kubectl-cache"
        self._command = [program, "--kubeconfig", kubeconfig, "--cache-dir", cache]

    def __call__(self, *words, given=()):
        text = json.dumps({"apiVersion": "v1", "kind": "List", "items": list(given)})
        command = [*self._command, *words, *(("-f", "-") if given else ())]
        done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=240)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def apply(self, *manifests):
        self("apply", given=manifests)

    def get(self, *words):
        return json.loads(self("get", *words, "-o", "json"))

    def wait(self, name, state):
        self("wait", name, f"--for=condition={state}", "--timeout=200s")
        return self.get(name)

    def events(self, name):
        """The reason and message of each."""
        selector = f"involvedObject.uid={self.get(name)['metadata']['uid']}"
        events = self.get("events", "-A", "--field-selector", selector)["items"]
        return [f"{event['reason']}: {event['message']}" for event in events]

    def told(self, name, reason, text=""):
        def check():
            events = self.events(name)
            assert any(e.startswith(reason) and text in e for e in events), events
            return True

        until(check)

    def marked(self, name, stage):
        until(
            lambda: self.get(name)["metadata"].get("annotations", {}).get(MARK, "").endswith(stage)
        )

    @contextmanager
    def hub_with(self, *flags):
        """Meanwhile the hub runs with further flags."""
        box = self._fed.box
        words, log = psutil.Process(box.pid("hub")).cmdline(), box.log("hub")
        box.kill("hub")
        before = log.read_text().count("the bridge takes")
        with spawn([*words, *flags], log=log) as hub:
            try:
                until(lambda: log.read_text().count("the bridge takes") > before)
                yield
            finally:
                hub.kill()
        self._fed.revive()

    def clear(self):
        """Delete all that a test has applied, and wait until the hub has let go of it."""
        self._fed.revive()
        self("delete", ",".join(_USED), "--all", "--wait=false")
        self("delete", "hj", "--all", "-A")

        def held(kind):
            objects = self._fed.hub.list(kind, all_namespaces=True)
            return [obj.name for obj in objects if "managedFields" in obj.to_dict()["metadata"]]

        for kind in _USED:
            until(lambda kind=kind: not held(kind))
