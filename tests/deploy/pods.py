"""Does what a kubelet would with an installed chart, but with this machine's folders and processes.

A container keeps its arguments, variables and service account. Only places change: a volume
becomes a folder, and `0.0.0.0` and the names of Services become addresses on loopback.
"""

import json
import random
import re
import sys
import urllib.request
from base64 import b64decode
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import yaml

from hyperfed_services.runtime.programs import find_programs
from tests.deploy.releases import workloads

_ENTRYPOINT = Path(__file__).with_name("entrypoint.py")


def pod_address():
    return "127." + ".".join(str(random.SystemRandom().randrange(2, 255)) for _ in range(3))


class Pod:
    def __init__(self, namespace, workload, folder, *, index=0, address=None, hosts=()):
        """`hosts` gives the address of each DNS name."""
        objects = namespace.objects()
        self.name, self.address = f"{workload}-{index}", address or pod_address()
        self.folder = folder / self.name
        self._namespace = namespace
        self._hosts = {"0.0.0.0": self.address, **dict(hosts)}
        self._spec = workloads(objects)[workload]["spec"]["template"]["spec"]
        [self._container] = self._spec["containers"]
        secrets = {o["metadata"]["name"]: o.get("data") for o in objects if o["kind"] == "Secret"}
        for volume in self._spec["volumes"]:
            if secret := volume.get("secret"):
                self._fill(volume["name"], secrets[secret["secretName"]], secret.get("items"))
        self.folder.mkdir(parents=True, exist_ok=True)
        if self._spec.get("automountServiceAccountToken", True):
            self._mount_account()

    def volume(self, name):
        folder = self.folder / "volumes" / name
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def command(self, *instead):
        """`instead` is what `kubectl exec POD -- hyperfed` would be given."""
        return self._command(self._container | ({"args": instead} if instead else {}))

    def passes(self, probe):
        asked = self._container[probe]["httpGet"]
        url = f"http://{self.address}:{self.port(asked['port'])}{asked['path']}"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with suppress(OSError), opener.open(url, timeout=5):
            return True
        return False

    def port(self, name):
        return next(p["containerPort"] for p in self._container["ports"] if p["name"] == name)

    def _fill(self, volume, data, items):
        for item in items or [{"key": key, "path": key} for key in data]:
            (self.volume(volume) / item["path"]).write_bytes(b64decode(data[item["key"]]))

    def _mount_account(self):
        account = self._spec["serviceAccountName"]
        token = self._namespace.kubectl("create", "token", account, "--duration=6h")
        (self.volume("account") / "token").write_text(token.strip())
        (self.volume("account") / "namespace").write_text(self._namespace.name)
        authority = b64decode(self._cluster()["certificate-authority-data"])
        (self.volume("account") / "ca.crt").write_bytes(authority)

    def _cluster(self):
        return yaml.safe_load(self._namespace.kubeconfig.read_text())["clusters"][0]["cluster"]

    def _expand(self, container, places):
        """Its variables and arguments, with each of `places` replaced."""
        pattern = "|".join(map(re.escape, sorted(places, key=len, reverse=True)))
        server = urlsplit(self._cluster()["server"])
        env = {
            "KUBERNETES_SERVICE_HOST": server.hostname,
            "KUBERNETES_SERVICE_PORT": str(server.port),
        }
        fields = {"status.podIP": self.address, "metadata.name": self.name}

        def local(text):
            expanded = re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], text)
            return re.sub(pattern, lambda match: places[match[0]], expanded)

        for entry in container.get("env", ()):
            source = entry.get("valueFrom")
            value = fields[source["fieldRef"]["fieldPath"]] if source else local(entry["value"])
            env[entry["name"]] = value
        return env, list(map(local, container["args"]))

    def _command(self, container):
        mounts = {m["mountPath"]: str(self.volume(m["name"])) for m in container["volumeMounts"]}
        env, arguments = self._expand(container, mounts | self._hosts)
        if container.get("command") == ["etcd"]:
            return [str(find_programs("etcd")["etcd"]), *arguments]
        variables = self.folder / f"{container['name']}.json"
        variables.write_text(json.dumps(env))
        return [sys.executable, str(_ENTRYPOINT), str(variables), *arguments]
