"""Builds small manifests of the kinds that run in a single cluster, and a fleet for them."""

from hyperfed import registry
from hyperfed.features import ALL as ALL_FEATURES
from hyperfed.kinds.podgroups import LEGACY_PLUGINS, PLUGINS, VOLCANO, GangScheduler
from hyperfed_hub.assignments.manifests import child_companions
from hyperfed_hub.model.reports import MemberInfo, TaskReport
from tests.hub.builders import GPU, manifest
from tests.hub.world import World

UNDER_VOLCANO = GangScheduler(VOLCANO, "volcano")
UNDER_PLUGINS = GangScheduler(PLUGINS, "coscheduler")
UNDER_LEGACY = GangScheduler(LEGACY_PLUGINS, "old-coscheduler")
SERVED = frozenset(f"{k.api_version}/{k.name}" for k in registry.KINDS if k.workload)


def pods(gpus=1, name="main", **fields):
    limits = {"cpu": 1} | ({GPU: gpus} if gpus else {})
    container = {"name": name, "image": "train:1", "resources": {"limits": limits}}
    return {"spec": {"containers": [container], **fields}}


def _roles(container, pod=None, **roles):
    return {
        role: {"replicas": count, "template": pods(gpus, container, **(pod or {}))}
        for role, (count, gpus) in roles.items()
    }


def tfjob(name="job", workers=3, gpus=1, pod=None, run=None, **scheduling):
    roles = _roles("tensorflow", pod, Worker=(workers, gpus), PS=(1, 0))
    policy = (run or {}) | ({"schedulingPolicy": scheduling} if scheduling else {})
    spec = {"tfReplicaSpecs": roles} | ({"runPolicy": policy} if policy else {})
    return manifest(registry.TFJOB, name, spec=spec)


def pytorchjob(name="job", workers=2, gpus=1, **spec):
    roles = _roles("pytorch", Master=(1, gpus), Worker=(workers, gpus))
    return manifest(registry.PYTORCHJOB, name, spec={"pytorchReplicaSpecs": roles, **spec})


def mpijob(name="job", **spec):
    roles = _roles("main", Launcher=(1, 0), Worker=(2, 1))
    return manifest(registry.MPIJOB, name, spec={"mpiReplicaSpecs": roles, **spec})


def _job_spec(parallelism=2, gpus=1, **spec):
    return {"parallelism": parallelism, "template": pods(gpus, restartPolicy="Never"), **spec}


def batch_job(name="job", **spec):
    return manifest(registry.BATCH_JOB, name, spec=_job_spec(**spec))


def jobset(name="job", after=None, **job):
    first = {"name": "fetch", "template": {"spec": _job_spec(1, 0, completions=1)}}
    second = {
        "name": "train",
        "replicas": 2,
        "template": {"spec": _job_spec(**{"completions": 2} | job)},
    }
    second |= {"dependsOn": [{"name": "fetch", "status": after}]} if after else {}
    return manifest(registry.JOBSET, name, spec={"replicatedJobs": [first, second]})


def _ray(replicas=2, **group):
    workers = {"groupName": "gpu", "replicas": replicas, "template": pods(), **group}
    return {"headGroupSpec": {"template": pods(0)}, "workerGroupSpecs": [workers]}


def ray_cluster(name="job", **group):
    return manifest(registry.RAYCLUSTER, name, spec=_ray(**group))


def ray_job(name="job", **spec):
    spec = {"entrypoint": "train", "rayClusterSpec": _ray(), **spec}
    return manifest(registry.RAYJOB, name, spec=spec)


def leader_worker_set(name="job", replicas=2):
    group = {"size": 3, "leaderTemplate": pods(0), "workerTemplate": pods()}
    spec = {"replicas": replicas, "leaderWorkerTemplate": group}
    return manifest(registry.LEADER_WORKER_SET, name, spec=spec)


def pod_clique_set(name="job", **clique):
    spec = {"roleName": "decode", "replicas": 4, "podSpec": pods()["spec"], **clique}
    template = {"cliques": [{"name": "decode", "spec": spec}]}
    return manifest(registry.POD_CLIQUE_SET, name, spec={"replicas": 1, "template": template})


def used_gpus(world, queue="default"):
    return world.state.quota.used.get(queue, {}).get(GPU, 0) // 1000


class KindWorld(World):
    """Its clusters serve every built-in kind, under Volcano, until `serve` says otherwise."""

    def join(self, name, nodes, labels=None, **spec):
        super().join(name, nodes, labels, **spec)
        self.serve(name, UNDER_VOLCANO)

    def serve(self, cluster, *schedulers, kinds=SERVED, features=ALL_FEATURES):
        member = self.members[cluster]
        member.info = MemberInfo(
            kinds=frozenset(kinds), gang_schedulers=schedulers, features=features
        )
        member.sent = None
        self.settle()

    def manifest(self, name="job"):
        [only] = self.manifests(name).values()
        return only

    def companions(self, name="job"):
        [child] = self.placement(name).children.values()
        return child_companions(self.uids[name], child)

    def show(self, task, name="job", **counts):
        """From now on the member has just these pods of that task."""
        [(member, id_)] = self.attempts(name)
        member.binds, job = False, member.jobs[id_]
        job.tasks[task] = TaskReport(task, **{"running": counts.get("bound", 0)} | counts)
        job.pods[task] = (job.pods[task] or [next(iter(member.nodes))] * 99)[
            : counts.get("bound", 0)
        ]
        self.settle()
