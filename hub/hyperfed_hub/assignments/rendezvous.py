"""What a child's seat adds to its VCJob: variables, and a Service by which it is found.

A variable can't do arithmetic, and a task's pods share one template, so no pod is told its rank.
torchrun's c10d rendezvous hands the ranks out instead.
"""

from hyperfed.jsontypes import Json
from hyperfed.kinds import podsets
from hyperfed.kinds.paths import with_value
from hyperfed.quantity import UNIT, accelerators_among, parse_quantity
from hyperfed_hub.model.records import Child, Meeting, RankInfo

_TASK_INDEX = {"fieldRef": {"fieldPath": "metadata.annotations['volcano.sh/task-index']"}}
_POD_IP = {"fieldRef": {"fieldPath": "status.podIP"}}
_PUBLISH, _NO_POLICY = "--publish-not-ready-addresses", "--disable-network-policy"


def with_ranks(spec: Json, uid: str, child: Child, seat: RankInfo) -> Json:
    meeting, offset = seat.meeting, seat.offset
    for position, task in enumerate(spec["tasks"]):
        pod = task["template"]["spec"]
        if meeting and meeting.torch.includes(task["name"]):
            containers = [
                podsets.container_with(c, _torch_variables(uid, child, meeting, task, c))
                for c in pod["containers"]
            ]
            pod = pod | {"containers": containers}
        pod = podsets.with_variables(pod, _own_variables(child, seat, offset))
        spec = with_value(spec, ("tasks", position, "template", "spec"), pod)
        offset += task["replicas"]
    return spec | {"plugins": _plugins(spec.get("plugins", {}), seat)} if meeting else spec


def is_isolated(child: Child) -> bool:
    """Whether it needs a NetworkPolicy that admits its siblings."""
    seat = child.seat
    return bool(seat and seat.meeting and seat.meeting.isolated and seat.count > 1)


def declines_policy(spec: Json) -> bool:
    """Whether the user has told `svc` to make none. Of several such flags the last counts."""
    flags = (flag.lstrip("-").partition("=") for flag in spec.get("plugins", {}).get("svc") or ())
    values = [value for name, _, value in flags if name == _NO_POLICY.lstrip("-")]
    return bool(values) and values[-1].lower() in ("", "1", "t", "true")


def _own_variables(child: Child, seat: RankInfo, offset: int) -> podsets.Variables:
    return {
        "HYPERFED_WORKLOAD": seat.workload,
        "HYPERFED_CLUSTER": child.cluster,
        "HYPERFED_CHILD_INDEX": str(seat.index),
        "HYPERFED_CHILD_COUNT": str(seat.count),
        "HYPERFED_RANK_OFFSET": str(offset),
        "HYPERFED_TASK_INDEX": _TASK_INDEX,
        "HYPERFED_WORLD_SIZE": str(seat.world),
    }


def _torch_variables(
    uid: str, child: Child, meeting: Meeting, task: Json, container: Json
) -> podsets.Variables:
    torch = meeting.torch
    conf = f"join_timeout={torch.timeout},read_timeout={torch.timeout}"
    return {
        "PET_NNODES": str(meeting.nodes),
        "PET_NPROC_PER_NODE": torch.nproc_per_node or str(_accelerators(container) or 1),
        "PET_RDZV_BACKEND": "c10d",
        "PET_RDZV_ID": f"{uid}-{child.attempt}",
        "PET_RDZV_ENDPOINT": f"{meeting.host}:{torch.port}",
        "PET_RDZV_CONF": conf + _hosting(child, meeting, task),
        "PET_LOCAL_ADDR": _POD_IP,
        # For commands that were written for Volcano's own plugin.
        "MASTER_ADDR": meeting.host,
        "MASTER_PORT": str(torch.port),
        "WORLD_SIZE": str(meeting.nodes),
    }


def _hosting(child: Child, meeting: Meeting, task: Json) -> str:
    """Left alone, torchrun hosts if the endpoint resolves to its pod at the moment it starts."""
    if (child.key, task["name"]) != (meeting.child, meeting.task):
        return ",is_host=0"
    on_node = task["template"]["spec"].get("hostNetwork")
    if task["replicas"] > 1 and (meeting.own_name or on_node):
        return ""
    # The task's other pods then open a store too, but all connect to the endpoint's.
    return ",is_host=1"


def _accelerators(container: Json) -> int:
    resources = container.get("resources", {})
    amounts = resources.get("requests", {}) | resources.get("limits", {})
    counts = [parse_quantity(amounts[name]) // UNIT for name in accelerators_among(amounts)]
    return min(filter(None, counts), default=0)


def _plugins(own: Json, seat: RankInfo) -> Json:
    """Volcano appends the variables of its `pytorch` plugin, so they would win."""
    # Alone, Volcano's NetworkPolicy would shut the siblings out.
    alone = seat.count > 1 and not (seat.meeting and seat.meeting.isolated)
    wanted = (_PUBLISH, _NO_POLICY) if alone else (_PUBLISH,)
    kept = [flag for flag in own.get("svc") or () if not flag.startswith(wanted)]
    others = {name: flags for name, flags in own.items() if name != "pytorch"}
    return others | {"svc": [*kept, *(f"{flag}=true" for flag in wanted)]}
