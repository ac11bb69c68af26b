"""Adds to a child's VCJob the variables and the Service by which its pods find the others.

A variable can't do arithmetic, and a task's pods share one template, so no pod is told its rank.
torchrun's c10d rendezvous hands the ranks out instead.
"""

from hyperfed.dra.mark import accelerators_of
from hyperfed.jsontypes import Json
from hyperfed.kinds import podsets
from hyperfed.kinds.paths import with_value
from hyperfed.quantity import UNIT, accelerators_among, parse_quantity
from hyperfed_hub.model.records import Child, RankInfo, Rendezvous

_TASK_INDEX = {"fieldRef": {"fieldPath": "metadata.annotations['volcano.sh/task-index']"}}
_POD_IP = {"fieldRef": {"fieldPath": "status.podIP"}}
_PUBLISH, _NO_POLICY = "--publish-not-ready-addresses", "--disable-network-policy"


def with_ranks(spec: Json, uid: str, child: Child, rank_info: RankInfo) -> Json:
    rendezvous, offset = rank_info.meeting, rank_info.offset
    for position, task in enumerate(spec["tasks"]):
        pod = task["template"]["spec"]
        if rendezvous and rendezvous.torch.includes(task["name"]):
            containers = [
                podsets.container_with(c, _torch_variables(uid, child, rendezvous, task, c))
                for c in pod["containers"]
            ]
            pod = pod | {"containers": containers}
        pod = podsets.with_variables(pod, _own_variables(child, rank_info, offset))
        spec = with_value(spec, ("tasks", position, "template", "spec"), pod)
        offset += task["replicas"]
    return spec | {"plugins": _plugins(spec.get("plugins", {}), rank_info)} if rendezvous else spec


def is_isolated(child: Child) -> bool:
    """Whether it needs a NetworkPolicy that admits its siblings."""
    rank_info = child.seat
    return bool(
        rank_info and rank_info.meeting and rank_info.meeting.isolated and rank_info.count > 1
    )


def declines_policy(spec: Json) -> bool:
    """Whether the user has told `svc` to make none. Of several such flags the last counts."""
    flags = (flag.lstrip("-").partition("=") for flag in spec.get("plugins", {}).get("svc") or ())
    values = [value for name, _, value in flags if name == _NO_POLICY.lstrip("-")]
    return bool(values) and values[-1].lower() in ("", "1", "t", "true")


def _own_variables(child: Child, rank_info: RankInfo, offset: int) -> podsets.Variables:
    size = child.template.size
    return {
        **({"HYPERFED_GPUS_PER_POD": str(size.per_pod)} if size else {}),
        "HYPERFED_WORKLOAD": rank_info.workload,
        "HYPERFED_CLUSTER": child.cluster,
        "HYPERFED_CHILD_INDEX": str(rank_info.index),
        "HYPERFED_CHILD_COUNT": str(rank_info.count),
        "HYPERFED_RANK_OFFSET": str(offset),
        "HYPERFED_TASK_INDEX": _TASK_INDEX,
        "HYPERFED_WORLD_SIZE": str(rank_info.world),
    }


def _torch_variables(
    uid: str, child: Child, rendezvous: Rendezvous, task: Json, container: Json
) -> podsets.Variables:
    torch = rendezvous.torch
    conf = f"join_timeout={torch.timeout},read_timeout={torch.timeout}"
    return {
        "PET_NNODES": str(rendezvous.nodes),
        "PET_NPROC_PER_NODE": torch.nproc_per_node or _processes(child, task, container),
        "PET_RDZV_BACKEND": "c10d",
        "PET_RDZV_ID": f"{uid}-{child.attempt}",
        "PET_RDZV_ENDPOINT": f"{rendezvous.host}:{torch.port}",
        "PET_RDZV_CONF": conf + _hosting(child, rendezvous, task),
        "PET_LOCAL_ADDR": _POD_IP,
        # For commands that were written for Volcano's own plugin.
        "MASTER_ADDR": rendezvous.host,
        "MASTER_PORT": str(torch.port),
        "WORLD_SIZE": str(rendezvous.nodes),
    }


def _hosting(child: Child, rendezvous: Rendezvous, task: Json) -> str:
    """Says who hosts the rendezvous. torchrun would guess by DNS, which may not be ready yet."""
    if (child.key, task["name"]) != (rendezvous.child, rendezvous.task):
        return ",is_host=0"
    on_node = task["template"]["spec"].get("hostNetwork")
    if task["replicas"] > 1 and (rendezvous.own_name or on_node):
        return ""
    # The task's other pods then open a store too, but all connect to the endpoint's.
    return ",is_host=1"


def _processes(child: Child, task: Json, container: Json) -> str:
    template, pod = child.template, task["template"]["spec"]
    claimed = accelerators_of(container, pod, template.namespace, template.claims)
    # With "gpu", torchrun counts those that it finds.
    return "gpu" if claimed is None else str(_accelerators(container) + claimed or 1)


def _accelerators(container: Json) -> int:
    resources = container.get("resources", {})
    amounts = resources.get("requests", {}) | resources.get("limits", {})
    counts = [parse_quantity(amounts[name]) // UNIT for name in accelerators_among(amounts)]
    return min(filter(None, counts), default=0)


def _plugins(own: Json, rank_info: RankInfo) -> Json:
    """The job's plugins, with `svc` and without `pytorch`, whose variables would replace ours."""
    # Alone, Volcano's NetworkPolicy would shut the siblings out.
    alone = rank_info.count > 1 and not (rank_info.meeting and rank_info.meeting.isolated)
    wanted = (_PUBLISH, _NO_POLICY) if alone else (_PUBLISH,)
    kept = [flag for flag in own.get("svc") or () if not flag.startswith(wanted)]
    others = {name: flags for name, flags in own.items() if name != "pytorch"}
    return others | {"svc": [*kept, *(f"{flag}=true" for flag in wanted)]}
