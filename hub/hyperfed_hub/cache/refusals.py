"""Reads from a report that a member won't make a child's pods, or not as they were fitted."""

import re

from hyperfed.admission import PODS_CHANGED, PODS_REFUSED, is_refusal
from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.cache.pod_admission import additions, admitted
from hyperfed_hub.model.records import Child
from hyperfed_hub.model.reports import ChildReport

AVOID_SECONDS = 10
"""The first time. A member whose agent may run pods dry isn't tried again until it says yes."""

_FAILED_CREATE = re.compile("Failed(To)?Create|CreateFailed")


def refuses_pods(report: ChildReport) -> bool:
    """An agent that can't run a pod dry passes on what the job's controller has said."""
    if not (report.reason and report.goes_on):
        return False
    said = _FAILED_CREATE.search(report.reason) and is_refusal(report.message)
    return report.reason == PODS_REFUSED or bool(said)


def refit(child: Child, report: ChildReport, member: ClusterInfo) -> str:
    """Why the child has to be fitted again, if the hub has learned what it would take."""
    if report.reason != PODS_CHANGED:
        return ""
    template = admitted(child.template, member.admissions)
    if template == child.template:
        return ""
    adds = additions(template) or "nothing to its pods after all"
    return f"fitted again, since admission in {child.cluster} adds {adds}"
