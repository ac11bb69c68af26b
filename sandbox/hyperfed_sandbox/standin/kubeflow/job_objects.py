"""Builds the pods, Services and MPI host file of a Kubeflow job."""

import copy

import orjson

from hyperfed.jsontypes import Json
from hyperfed_sandbox.standin.kubeflow.job import LABEL, Role, TrainingJob

_MPI_FOLDER = "/etc/mpi"
_MPI_VOLUME = "mpi-job-config"


def new_pod(job: TrainingJob, role: Role, index: int) -> Json:
    given = role.template.get("metadata") or {}
    labels = (given.get("labels") or {}) | _labels(job, role, index)
    if role is job.leader or (job.kind == "TFJob" and not job.leader and _first(job, role, index)):
        labels[f"{LABEL}job-role"] = "master"
    spec = copy.deepcopy(role.template.get("spec") or {})
    spec["restartPolicy"] = "Never" if role.restart_policy == "ExitCode" else role.restart_policy
    for container in spec.get("containers") or ():
        _extend(job, role, index, container)
    if job.kind == "MPIJob":
        added: list[Json] = [{"name": _MPI_VOLUME, "configMap": {"name": _config_name(job)}}]
        added += [{"name": "mpi-job-kubectl", "emptyDir": {}}] if role.name == "Launcher" else []
        spec["volumes"] = [*(spec.get("volumes") or ()), *added]
    marks = {"labels": labels, "annotations": given.get("annotations") or {}}
    return {"metadata": job.child_metadata(job.pod_name(role, index)) | marks, "spec": spec}


def new_service(job: TrainingJob, role: Role, index: int) -> Json:
    labels = _labels(job, role, index)
    ports = [{"name": job.port_name, "port": job.port(role)}]
    return {
        "metadata": job.child_metadata(job.pod_name(role, index)) | {"labels": labels},
        "spec": {"clusterIP": "None", "selector": labels, "ports": ports},
    }


def new_host_file(job: TrainingJob) -> Json:
    slots = job.spec.get("slotsPerWorker") or 1
    hosts = job.pod_names(job.workers) if job.workers else []
    data = {"hostfile": "".join(f"{host} slots={slots}\n" for host in hosts), "kubexec.sh": ""}
    return {"metadata": job.child_metadata(_config_name(job)), "data": data}


def _config_name(job: TrainingJob) -> str:
    return f"{job.name}-config"


def _first(job: TrainingJob, role: Role, index: int) -> bool:
    return role is job.workers and index == 0


def _labels(job: TrainingJob, role: Role, index: int) -> dict[str, str]:
    numbered = {} if role.name == "Launcher" else {f"{LABEL}replica-index": str(index)}
    return job.labels(role) | numbered


def _extend(job: TrainingJob, role: Role, index: int, container: Json) -> None:
    main = container.get("name") == job.flavour.container
    ports = container.get("ports") or []
    if main and all(port.get("name") != job.port_name for port in ports):
        container["ports"] = [*ports, {"name": job.port_name, "containerPort": job.flavour.port}]
    variables = {}
    if job.kind == "PyTorchJob":
        variables = _pytorch_variables(job, role, index)
    elif job.kind == "TFJob" and main and job.size > 1:
        variables = {"TF_CONFIG": _tf_config(job, role, index)}
    elif role.name == "Launcher":
        variables = {
            "OMPI_MCA_plm_rsh_agent": f"{_MPI_FOLDER}/kubexec.sh",
            "OMPI_MCA_orte_default_hostfile": f"{_MPI_FOLDER}/hostfile",
        }
        mount = {"name": _MPI_VOLUME, "mountPath": _MPI_FOLDER}
        container["volumeMounts"] = [*(container.get("volumeMounts") or ()), mount]
    added = [{"name": name, "value": value} for name, value in variables.items()]
    container["env"] = [*(container.get("env") or ()), *added]


def _tf_config(job: TrainingJob, role: Role, index: int) -> str:
    cluster = {
        other.name.lower(): [
            f"{pod}.{job.namespace}.svc:{job.port(other)}" for pod in job.pod_names(other)
        ]
        for other in job.roles
    }
    task = {"type": role.name.lower(), "index": index}
    return orjson.dumps({"cluster": cluster, "task": task, "environment": "cloud"}).decode()


def _pytorch_variables(job: TrainingJob, role: Role, index: int) -> dict[str, str]:
    per_node = str(job.spec.get("nprocPerNode") or "auto")
    nodes = str(job.size)
    if elastic := job.spec.get("elasticPolicy"):
        nodes = f"{elastic.get('minReplicas', nodes)}:{elastic.get('maxReplicas', nodes)}"
    variables = {"PYTHONUNBUFFERED": "1", "PET_NNODES": nodes, "PET_NPROC_PER_NODE": per_node}
    if job.leader:
        rank = "0" if role is job.leader else str(index + 1)
        master = {
            "MASTER_ADDR": job.pod_name(job.leader, 0),
            "MASTER_PORT": str(job.port(job.leader)),
        }
        variables |= master | {f"PET_{name}": value for name, value in master.items()}
        world = job.size * (int(per_node) if per_node.isdecimal() else 1)
        variables |= {"RANK": rank, "PET_NODE_RANK": rank, "WORLD_SIZE": str(world)}
    return variables
