"""Runs a chart's pod as a container of the image, with runc.

It gets what a kubelet would give it: arguments, variables, user, capabilities, a read-only root,
and volumes with their owners and modes. Only the network differs. It is this machine's, so
`0.0.0.0` becomes the pod's address on loopback.
"""

import json
import os
import subprocess
from contextlib import suppress

from hyperfed_services.runtime.programs import find_programs
from tests.deploy.pods import Pod

_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
_SYSTEM_MOUNTS = [
    {"destination": "/proc", "type": "proc", "source": "proc"},
    {"destination": "/dev", "type": "tmpfs", "source": "tmpfs", "options": ["mode=755"]},
    {"destination": "/dev/shm", "type": "tmpfs", "source": "shm", "options": ["mode=1777"]},
]


class ImagePod(Pod):
    def __init__(self, image, namespace, workload, folder, *, hosts=(), **options):
        super().__init__(namespace, workload, folder, **options)
        self._image = image
        self._runc = ["runc", "--root", str(self.folder / "runc")]
        self._id = f"hyperfed-test-{os.getpid()}-{self.name}-{self.address}"
        names = {"localhost": "127.0.0.1", self.name: self.address, **dict(hosts)}
        (self.folder / "hosts").write_text("".join(f"{a} {name}\n" for name, a in names.items()))
        (self.folder / "config.json").write_text(json.dumps(self._bundle()))

    def command(self, *instead):
        if instead:
            return self.exec("hyperfed", *instead)
        # If the tests are killed, runc can pass a SIGTERM on to the container, but no SIGKILL.
        tied = ("setpriv", "--pdeathsig=TERM")
        return [*tied, *self._runc, "run", "--bundle", str(self.folder), self._id]

    def exec(self, *words):
        return [*self._runc, "exec", self._id, *words]

    def remove(self):
        """Kills the container, if it runs."""
        subprocess.run([*self._runc, "delete", "--force", self._id], check=True)

    def _bundle(self):
        config, container = self._image.config, self._container
        security = self._spec["securityContext"] | container["securityContext"]
        assert security["capabilities"] == {"drop": ["ALL"]}
        env, arguments = self._expand(container, self._hosts)
        program = container.get("command", config["Entrypoint"])
        mounts = [*_SYSTEM_MOUNTS, _bind(self.folder / "hosts", "/etc/hosts", read_only=True)]
        mounts += self._volume_mounts(security["fsGroup"])
        if program == ["etcd"]:
            # Its own image is in a registry, so the sandbox's program stands in for it.
            etcd = find_programs("etcd")["etcd"].resolve()
            mounts.append(_bind(etcd, "/usr/local/bin/etcd", read_only=True))
        user = {"uid": security["runAsUser"], "gid": security["runAsGroup"]}
        return {
            "ociVersion": "1.0.2",
            "hostname": self.name,
            "root": {"path": str(self._image.root), "readonly": security["readOnlyRootFilesystem"]},
            "process": {
                "args": [*program, *arguments],
                "env": [*config["Env"], *(f"{name}={value}" for name, value in env.items())],
                "cwd": config.get("WorkingDir") or "/",
                "user": user | {"additionalGids": [security["fsGroup"]]},
                "capabilities": {},
                "noNewPrivileges": not security["allowPrivilegeEscalation"],
            },
            "mounts": mounts,
            "linux": {"namespaces": [{"type": kind} for kind in ("pid", "ipc", "uts", "mount")]},
        }

    def _volume_mounts(self, group):
        """A volume belongs to root and the pod's fsGroup, never to the container's user."""
        volumes = {volume["name"]: volume for volume in self._spec["volumes"]}
        mounts = list(self._container["volumeMounts"])
        if self._spec.get("automountServiceAccountToken", True):
            mounts.append({"name": "account", "mountPath": _ACCOUNT, "readOnly": True})
            volumes["account"] = {"secret": {"defaultMode": 0o640}}
        for mount in mounts:
            folder = self.volume(mount["name"])
            with suppress(KeyError):
                _project(folder, group, volumes[mount["name"]]["secret"]["defaultMode"])
            os.chown(folder, 0, group)
            folder.chmod(0o2777 if mount["name"] in volumes else 0o2775)
            yield _bind(folder, mount["mountPath"], mount.get("readOnly", False))


def _project(folder, group, mode):
    """Each key is a link through `..data`, as in a Secret's volume."""
    files = list(folder.iterdir())
    (folder / "..current").mkdir(mode=0o755)
    (folder / "..data").symlink_to("..current")
    for file in files:
        os.chown(file, 0, group)
        file.chmod(mode)
        file.rename(folder / "..current" / file.name)
        file.symlink_to(f"..data/{file.name}")


def _bind(source, destination, read_only):
    options = ["bind", "ro" if read_only else "rw"]
    return {"destination": destination, "type": "bind", "source": str(source), "options": options}
