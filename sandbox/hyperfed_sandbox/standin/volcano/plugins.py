"""Simulates Volcano's `env`, `svc` and `ssh` plugins, which extend pods and create objects."""

from hyperfed.jsontypes import Json
from hyperfed_sandbox.standin.volcano.vcjob import Job

OBJECT_KINDS = ("Service", "ConfigMap", "Secret", "NetworkPolicy")
KNOWN = ("env", "svc", "ssh", "pytorch", "tensorflow", "mpi", "ray", "hcclrank")

_SSH_FILES = ("id_rsa", "id_rsa.pub", "authorized_keys", "config")


def _enabled(job: Job) -> dict[str, list[str]]:
    return job.spec.get("plugins") or {}


def controlled_resources(job: Job) -> dict[str, str]:
    return {f"plugin-{name}": name for name in _enabled(job)}


def plugin_objects(job: Job) -> dict[str, Json]:
    """The objects that the job's plugins create, by kind. A job has at most one of each."""
    plugins = _enabled(job)
    objects: dict[str, Json] = {}
    if "svc" in plugins:
        own = {"volcano.sh/job-name": job.name, "volcano.sh/job-namespace": job.namespace}
        objects["Service"] = {
            "metadata": job.child_metadata(job.name),
            "spec": {"clusterIP": "None", "selector": own},
        }
        objects["ConfigMap"] = {
            "metadata": job.child_metadata(f"{job.name}-svc"),
            "data": _hosts(job),
        }
        if not {"--disable-network-policy", "--disable-network-policy=true"} & set(
            plugins["svc"] or ()
        ):
            objects["NetworkPolicy"] = {
                "metadata": job.child_metadata(job.name),
                "spec": {
                    "podSelector": {"matchLabels": own},
                    "ingress": [{"from": [{"podSelector": {"matchLabels": own}}]}],
                    "policyTypes": ["Ingress"],
                },
            }
    if "ssh" in plugins:
        # No pod runs an SSH server, so the files are there but empty.
        objects["Secret"] = {
            "metadata": job.child_metadata(f"{job.name}-ssh"),
            "data": dict.fromkeys(_SSH_FILES, ""),
        }
    return objects


def _hosts(job: Job) -> dict[str, str]:
    data = {}
    for task in job.tasks:
        hosts = [f"{job.pod_name(task, index)}.{job.name}" for index in range(task.replicas)]
        name = task.name.replace("-", "_")
        data[f"{name}.host"] = "\n".join(hosts)
        data[f"VC_{name.upper()}_HOSTS"] = ",".join(hosts)
        data[f"VC_{name.upper()}_NUM"] = str(task.replicas)
    return data


def extend_pod(job: Job, spec: Json, name: str, index: int) -> None:
    """Like the real plugins, this appends variables without looking for the user's own."""
    plugins = _enabled(job)
    env: list[Json] = []
    mounts: list[Json] = []
    volumes: list[Json] = []
    if "env" in plugins:
        env += [{"name": key, "value": str(index)} for key in ("VK_TASK_INDEX", "VC_TASK_INDEX")]
    if "svc" in plugins:
        hosts = f"{job.name}-svc"
        spec["hostname"] = spec.get("hostname") or name
        spec["subdomain"] = spec.get("subdomain") or job.name
        for task in job.tasks:
            for suffix in ("HOSTS", "NUM"):
                key = f"VC_{task.name.replace('-', '_').upper()}_{suffix}"
                source = {"configMapKeyRef": {"name": hosts, "key": key}}
                env.append({"name": key, "valueFrom": source})
        volumes.append({"name": hosts, "configMap": {"name": hosts}})
        mounts.append({"name": hosts, "mountPath": "/etc/volcano"})
    if "ssh" in plugins:
        keys = f"{job.name}-ssh"
        items = [{"key": file, "path": f".ssh/{file}"} for file in _SSH_FILES]
        secret = {"secretName": keys, "items": items, "defaultMode": 0o600}
        volumes.append({"name": keys, "secret": secret})
        mounts.append({"name": keys, "mountPath": "/root/.ssh", "subPath": ".ssh"})
    _append(spec, "volumes", volumes)
    for container in [*(spec.get("initContainers") or ()), *(spec.get("containers") or ())]:
        _append(container, "env", env)
        _append(container, "volumeMounts", mounts)


def _append(obj: Json, field: str, items: list[Json]) -> None:
    if items:
        obj[field] = [*(obj.get(field) or ()), *items]
