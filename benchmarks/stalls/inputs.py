"""Builds the requests that are costly to decide, and the small jobs that must not notice them."""

from hyperfed.jsontypes import Json

GPU, GPUS_PER_NODE, CLUSTERS = "nvidia.com/gpu", 8, 3
NODE = {"cpu": "96", "memory": "1Ti", "pods": "110", GPU: str(GPUS_PER_NODE)}
HEAVY, OTHER = "heavy", "other"
"""The namespaces of the user with the costly requests, and of the one who watches."""
_VCJOB = {"apiVersion": "batch.volcano.sh/v1alpha1", "kind": "Job"}
_HYPERJOB = {"apiVersion": "training.volcano.sh/v1alpha1", "kind": "HyperJob"}
_AUTO = {"splitPolicy": {"mode": "auto"}}


def used_by_others(index: int) -> dict[str, str]:
    """As in a real cluster, hardly two nodes have the same amounts free."""
    return {"cpu": f"{100 + index * 37}m", "memory": f"{1 + index * 13 % 200}Gi"}


def _task(pods: int, gpus: int, millicpus: int = 1000, name: str = "worker") -> Json:
    limits = {"cpu": f"{millicpus}m"} | ({GPU: str(gpus)} if gpus else {})
    container = {"name": "main", "image": "example.com/trainer:1", "resources": {"limits": limits}}
    spec = {"restartPolicy": "Never", "containers": [container]}
    return {"name": name, "replicas": pods, "template": {"spec": spec}}


def _object(kind: Json, name: str, spec: Json, namespace: str = HEAVY) -> Json:
    return kind | {"metadata": {"name": name, "namespace": namespace}, "spec": spec}


def small_job(name: str) -> Json:
    return _object(_VCJOB, name, {"tasks": [_task(1, 0, 100)]}, OTHER)


def oversized_job() -> Json:
    """It waits, so each read of it needs the scheduler."""
    return _object(_VCJOB, "waiting", {"tasks": [_task(1, GPUS_PER_NODE + 1, 100)]}, OTHER)


def fenced_job() -> Json:
    """Its agent stops it if the hub doesn't answer for half a minute."""
    job = small_job("fenced")
    job["metadata"]["annotations"] = {
        "hyperfed.io/on-cluster-loss": "Fence",
        "hyperfed.io/cluster-loss-timeout": "30s",
    }
    return job


def _unlike_groups(sizes: list[int]) -> list[Json]:
    specs = ({"tasks": [_task(pods, GPUS_PER_NODE, 8000 + n)]} for n, pods in enumerate(sizes))
    return [{"name": f"g{n}", "replicas": 1, "templateSpec": spec} for n, spec in enumerate(specs)]


def oversized_gang(size: int) -> Json:
    """Small children and automatic splits that ask for 208 nodes of about 192, times `size`."""
    spec = {"tasks": [_task(1, 0, name="master"), _task(40, GPUS_PER_NODE)]}
    splits = [{"name": f"auto{n}", "templateSpec": spec, **_AUTO} for n in range(4 * size)]
    return _object(_HYPERJOB, "gang", {"replicatedJobs": _unlike_groups([4] * 12 * size) + splits})


def unpackable_gang(nodes: int) -> Json:
    """It passes every count, so the search for it runs until its budget is spent.

    Each cluster has an odd number of `nodes`, of which these children must leave one unused.
    The gang asks for all the fleet's nodes but one.
    """
    pods = CLUSTERS * nodes - 1
    sixes = pods // 12
    fours, rest = divmod(pods - 6 * sixes, 4)
    sizes = [6] * sixes + [4] * fours + [2] * (rest // 2)
    return _object(_HYPERJOB, "gang", {"replicatedJobs": _unlike_groups(sizes)})


def waiting_jobs(count: int, nodes: int) -> list[Json]:
    """No two are alike, and each needs one node more than a cluster has."""
    tasks = (_task(nodes + 1, GPUS_PER_NODE, 1000 + n) for n in range(count))
    return [_object(_VCJOB, f"job-{n}", {"tasks": [task]}) for n, task in enumerate(tasks)]


def _policies(kind: str, count: int, spec: Json) -> list[Json]:
    """Each names a job that doesn't exist."""
    policy = {"apiVersion": "policy.karmada.io/v1alpha1", "kind": kind}
    selectors = ([_VCJOB | {"name": f"absent-{n}"}] for n in range(count))
    return [
        _object(policy, f"policy-{n}", spec | {"resourceSelectors": own})
        for n, own in enumerate(selectors)
    ]


def override_policies(count: int) -> list[Json]:
    image = {"component": "Registry", "operator": "replace", "value": "mirror.example.com"}
    target = {"clusterNames": ["cluster-0"]}
    rule = {"targetCluster": target, "overriders": {"imageOverrider": [image]}}
    return _policies("OverridePolicy", count, {"overrideRules": [rule]})


def override_for_all() -> Json:
    """It selects every job of its namespace, so the hub checks it against each."""
    [policy] = override_policies(1)
    return policy | {
        "metadata": policy["metadata"] | {"name": "all"},
        "spec": policy["spec"] | {"resourceSelectors": [_VCJOB]},
    }


def propagation_policies(count: int) -> list[Json]:
    placement = {"clusterAffinity": {"clusterNames": ["cluster-0", "cluster-1"]}}
    return _policies("PropagationPolicy", count, {"placement": placement})


def priority_classes() -> list[Json]:
    kind = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass"}
    return [kind | {"metadata": {"name": n}, "value": v} for n, v in (("low", 1), ("high", 100))]


def low_jobs(nodes: int) -> list[Json]:
    """One for each GPU of the fleet."""
    spec = {"priorityClassName": "low", "tasks": [_task(1, 1)]}
    return [_object(_VCJOB, f"low-{n}", spec) for n in range(CLUSTERS * nodes * GPUS_PER_NODE)]


def preemptor(nodes: int) -> Json:
    """It needs half of the fleet."""
    spec = {"priorityClassName": "high", "tasks": [_task(CLUSTERS * nodes // 2, GPUS_PER_NODE)]}
    group = {"name": "train", "templateSpec": spec, **_AUTO}
    return _object(_HYPERJOB, "high", {"replicatedJobs": [group]})
