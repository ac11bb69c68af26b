"""Builds manifests for the tests. A pod takes a whole 8-GPU node, and runs until told to end."""

from hyperfed_sandbox.standin.node.kubelet import RUN_SECONDS

GPU, AMD, ASCEND = "nvidia.com/gpu", "amd.com/gpu", "huawei.com/ascend910b"
IMAGE = "registry.example/train:1"


def job_spec(pods=1, *, each=8, resource=GPU, seconds="inf", image=IMAGE, marks=(), pod=(), **spec):
    """`marks` are the pods' annotations, and `pod` goes into their spec."""
    container = {
        "name": "main",
        "image": image,
        "resources": {"requests": {resource: each}, "limits": {resource: each}},
    }
    template = {
        "metadata": {"annotations": {RUN_SECONDS: str(seconds), **dict(marks)}},
        "spec": {"restartPolicy": "Never", "containers": [container], **dict(pod)},
    }
    return {"tasks": [{"name": "worker", "replicas": pods, "template": template}], **spec}


def manifest(api_version, kind, name, **fields):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, **fields}


def vcjob(name, pods=1, **options):
    return manifest("batch.volcano.sh/v1alpha1", "Job", name, spec=job_spec(pods, **options))


def pod_template(gpus=1, *, container="main", node=None, seconds="inf", **spec):
    main = {"name": container, "image": IMAGE, "resources": {"limits": {"cpu": 1, GPU: gpus}}}
    pinned = {"nodeSelector": {"kubernetes.io/hostname": node}} if node else {}
    return {
        "metadata": {"annotations": {RUN_SECONDS: str(seconds)}},
        "spec": {"containers": [main], **pinned, **spec},
    }


def tfjob(name, node, gpus=1, **spec):
    """Three workers of `gpus` each, and a parameter server that never exits."""
    roles = {
        role: {"replicas": pods, "template": pod_template(each, container="tensorflow", node=node)}
        for role, pods, each in (("PS", 1, 0), ("Worker", 3, gpus))
    }
    return manifest("kubeflow.org/v1", "TFJob", name, spec={"tfReplicaSpecs": roles, **spec})


def batch_job(name, template, **spec):
    return manifest("batch/v1", "Job", name, spec={"template": template, **spec})


def group(name="g", pods=1, *, children=1, on=(), split=None, **options):
    """`on` is a cluster or several, and `split` the GPUs that the hub may divide as it likes."""
    entry = {"name": name, "replicas": children, "templateSpec": job_spec(pods, **options)}
    if on:
        entry["clusterNames"] = [on] if isinstance(on, str) else list(on)
    if split:
        entry["splitPolicy"] = {"mode": "auto", "accelerators": split, "acceleratorType": GPU}
    return entry


def gang(name, *groups, **spec):
    spec = {"replicatedJobs": list(groups), **spec}
    return manifest("training.volcano.sh/v1alpha1", "HyperJob", name, spec=spec)


def hyperjob(name, pods=1, **options):
    """A HyperJob of one group, whose children are NAME-g-0, NAME-g-1 and so on."""
    return gang(name, group("g", pods, **options))


def _policy(kind, job, **spec):
    name = job["metadata"]["name"]
    selector = {"apiVersion": job["apiVersion"], "kind": job["kind"], "name": name}
    spec = {"resourceSelectors": [selector], **spec}
    return manifest("policy.karmada.io/v1alpha1", kind, name, spec=spec)


def propagation(job, clusters, **placement):
    placement = {"clusterAffinity": {"clusterNames": list(clusters)}, **placement}
    return _policy("PropagationPolicy", job, placement=placement)


def override(job, cluster, **overriders):
    rule = {"targetCluster": {"clusterNames": [cluster]}, "overriders": overriders}
    return _policy("OverridePolicy", job, overrideRules=[rule])


def queue(name, gpus):
    return manifest(
        "scheduling.volcano.sh/v1beta1", "Queue", name, spec={"capability": {GPU: gpus}}
    )


def priority_class(name, value):
    return manifest("scheduling.k8s.io/v1", "PriorityClass", name, value=value)


def node(name, gpus=8):
    resources = {"cpu": "96", "memory": "1Ti", "pods": "110", GPU: str(gpus)}
    ready = [{"type": "Ready", "status": "True"}]
    status = {"capacity": resources, "allocatable": resources, "conditions": ready}
    return manifest("v1", "Node", name, status=status)


def tenant_pod(name, node_name, gpus=8):
    container = {"name": "main", "image": "tenant", "resources": {"limits": {GPU: gpus}}}
    pod = manifest("v1", "Pod", name, spec={"nodeName": node_name, "containers": [container]})
    pod["metadata"]["annotations"] = {RUN_SECONDS: "inf"}
    return pod


def nodes(count, resource=GPU, **fields):
    """One entry of a cluster's `nodes` in a fleet file."""
    return {"count": count, "resources": {"cpu": "96", "memory": "1Ti", resource: "8"}, **fields}


def tuned(job, **annotations):
    """The job with `hyperfed.io/` annotations, given with underscores for their hyphens."""
    named = {f"hyperfed.io/{k.replace('_', '-')}": str(v) for k, v in annotations.items()}
    return job | {"metadata": job["metadata"] | {"annotations": named}}
