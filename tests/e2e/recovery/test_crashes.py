"""SIGKILL at any moment loses no acknowledged job, restarts none, and runs none twice."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from hyperfed import Client
from hyperfed.errors import UnavailableError
from tests.e2e.builders import gang, group, hyperjob, vcjob
from tests.support import until


def some_job(name, rng):
    options = {"each": 1, "seconds": rng.choice([0, 0.3, 1])}
    return rng.choice(
        [
            vcjob(name, 2, **options),
            hyperjob(name, ttlSecondsAfterFinished=0, **options),
            hyperjob(name, children=3, **options),
            gang(name, *(group(c, on=c, **options) for c in ("west", "east", "north"))),
        ]
    )


def submit(config, jobs, pauses):
    """Returns the jobs that the hub acknowledged. None is sent again after a failure."""
    acknowledged = []
    with Client(config, timeout=2) as hub:
        for job, pause in zip(jobs, pauses, strict=True):
            time.sleep(pause)
            with suppress(UnavailableError):
                acknowledged += hub.apply(job)
    return acknowledged


@pytest.mark.long
@pytest.mark.parametrize("seed", [1, 2])
def test_kills_at_random_moments(fed, seed):
    rng = random.Random(seed)
    steady = fed.start(gang("steady", *(group(name, on=name) for name in fed.members)))
    steady_pods = fed.pods_running()
    agents = [f"agent/{name}" for name in fed.members]
    rounds = [["hub"], ["etcd"], rng.sample(agents, 2), rng.sample(["hub", "etcd", *agents], 3)]
    rng.shuffle(rounds)
    acknowledged = []
    with ThreadPoolExecutor(1) as pool:
        for number, victims in enumerate(rounds):
            # The pauses choose the moments; no check depends on their length.
            jobs = [some_job(f"job{number}{letter}", rng) for letter in "abcdef"]
            pauses = [rng.uniform(0, 0.3) for _ in jobs]
            submitting = pool.submit(submit, fed.box.config, jobs, pauses)
            for part in victims:
                time.sleep(rng.uniform(0.1, 0.7))
                fed.box.kill(part)
            fed.revive()
            acknowledged += submitting.result()

    assert acknowledged
    assert fed.pods_running() >= steady_pods
    fed.finish(steady)
    stored = [*fed.hub.list("hyperjob"), *fed.hub.list("vcjob")]
    assert {job.metadata.uid for job in acknowledged} <= {job.metadata.uid for job in stored}
    children = [child for job in stored for child in fed.reaches(job, "Completed").children]
    fed.settle()
    ran = sorted((job["metadata"]["name"], cluster) for cluster, job in fed.jobs_ever())
    assert ran == sorted((child.name, child.cluster) for child in children)
    assert len(fed.pods_ever()) == sum(child.replicas for child in children)


@pytest.mark.long
def test_an_api_server_is_killed(fed):
    job = fed.start(hyperjob("through", 2, on="north"))
    pods = fed.pods_running()
    fed.box.kill("member/north")
    meanwhile = fed.apply(hyperjob("meanwhile", on="north", seconds=0))
    until(lambda: fed.hub.get("cluster", "north").status.phase != "Ready")
    assert fed.running(fed.apply(hyperjob("elsewhere", on=["north", "east"]))) == {
        "elsewhere-g-0": "east"
    }
    fed.revive()
    fed.reaches(meanwhile, "Completed")
    fed.finish(job)
    assert fed.pods_ever("through-g-0") == pods
    assert sorted(fed.created()) == ["east", "north", "north"]
