"""Tests the columns of `hyperfed get`."""

import pytest

from hyperfed.resources import ChildStatus, Status
from hyperfed.summaries import headline, pod_summary


@pytest.mark.parametrize(
    ("counts", "summary"),
    [
        ({"replicas": 2, "running": 2, "not_ready": 1}, "1/2"),
        ({"replicas": 2, "running": 1, "pending": 1}, "1/2"),
        ({"replicas": 1, "succeeded": 4}, "4/4"),
    ],
)
def test_pods_are_up_if_they_work_or_have_succeeded(counts, summary):
    assert pod_summary(Status(children=[ChildStatus(name="job", **counts)])) == summary


def test_a_crashing_pod_comes_before_a_child_that_only_waits():
    waits = ChildStatus(name="a", message="waits")
    crashes = ChildStatus(name="b", message="pod b-0 crashed", running=1, not_ready=1)
    assert headline(Status(children=[waits, crashes])) == "b: pod b-0 crashed"
