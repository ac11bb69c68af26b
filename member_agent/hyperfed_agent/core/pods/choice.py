"""Chooses the pod of an attempt for a session, or says why there is none."""

from collections.abc import Sequence

from hyperfed.v1.inquiry_pb2 import PodChoiceAnswer, PodChoiceQuestion
from hyperfed_agent.core.model import Pod

_ENDED = ("succeeded", "failed", "terminating")


def choose_pod(pods: Sequence[Pod], question: PodChoiceQuestion) -> PodChoiceAnswer:
    """The first rank is never passed over for being late, since no other does its work."""
    # Kubeflow's manifests spell a role with capitals, and its pods without.
    tasks = (question.task, question.task.lower())
    matching = [
        pod
        for pod in pods
        if (not question.task or pod.task in tasks) and question.pod in ("", pod.name)
    ]
    candidates = matching if question.pod else [p for p in matching if p.state not in _ENDED]
    if not candidates:
        return PodChoiceAnswer()
    order = {task: position for position, task in enumerate(question.task_order)}
    # By length too, so that worker-10 comes after worker-9.
    pod = min(candidates, key=lambda p: (order.get(p.task, len(order)), len(p.name), p.name))
    wanted = question.container or next((c.name for c in pod.containers if c.default), "")
    container = next((c for c in pod.containers if c.name == wanted), None)
    if not container:
        names = ", ".join(c.name for c in pod.containers)
        return PodChoiceAnswer(obstacle=f"pod {pod.name} has no container {wanted}; it has {names}")
    if not container.running:
        cause = pod.fault or pod.unscheduled
        why = cause.message if cause else "it has ended" if container.began else "it is starting"
        return PodChoiceAnswer(
            obstacle=f"container {wanted} of pod {pod.name} isn't running: {why}"
        )
    return PodChoiceAnswer(pod=pod.name, container=wanted, several=len(candidates) > 1)
