"""Tests what users are told of a job whose pods fail."""

import re

import pytest

from hyperfed_sandbox.standin.node.kubelet import EXIT_CODE, RUN_SECONDS
from tests.e2e.builders import vcjob
from tests.support import until

pytestmark = pytest.mark.long
CRASH = {"metadata": {"annotations": {RUN_SECONDS: "1", EXIT_CODE: "1"}}}


def test_a_crashing_rank_heads_the_description_and_is_not_up(fed):
    job = fed.start(vcjob("ranks", 2, pod={"restartPolicy": "OnFailure"}))
    fed[fed.running(job)["ranks"]].patch("Pod", "ranks-worker-1", CRASH)
    until(lambda: fed.status(job).children[0].not_ready)

    heading, *_ = fed.cli("describe", "vcjob/ranks").stdout.split("\n\n")
    assert re.search(r"^Problem: +ranks: pod ranks-worker-1\b", heading, re.M), heading
    assert re.search(r"^Pods: +1/2 up$", heading, re.M), heading
    assert " 1/2 " in fed.cli("get", "vcjob/ranks").stdout
