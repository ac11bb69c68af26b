"""Detects that a member refuses a child's pods, or changes them after they were fitted."""

import re

from hyperfed.admission import PODS_CHANGED, PODS_REFUSED, is_refusal
from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.cache.pod_admission import additions, admitted
from hyperfed_hub.model.records import Child
from hyperfed_hub.model.reports import ChildReport

AVOID_SECONDS = 10
"""How long a member is avoided at first. If its agent can do dry runs, one must pass too."""

_FAILED_CREATE = re.compile("Failed(To)?Create|CreateFailed")


def refuses_pods(report: ChildReport) -> bool:
    """An agent that can't do dry runs passes on the message of the job's controller instead."""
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
