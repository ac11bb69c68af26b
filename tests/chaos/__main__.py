"""Runs jobs on real processes while it kills and freezes them, and judges by the members' records.

A member's record is a watch on its own API server, which keeps the UID of every job and pod.
"""

import argparse
import itertools
import random
import shutil
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hyperfed import UnavailableError
from tests.chaos import faults
from tests.chaos.fleet import CLUSTERS, running
from tests.e2e.builders import hyperjob, vcjob
from tests.e2e.member import owner
from tests.support import until

TAKE_OVER_SECONDS = 10
_DRAIN_SECONDS = 300


def persistently(call):
    while True:
        try:
            return call()
        except UnavailableError:
            time.sleep(0.2)


def submit(fleet, jobs, seconds, chance, expected):
    """Notes in `expected` how many pods each child of an acknowledged job has."""
    started = time.monotonic()
    for number in range(jobs):
        time.sleep(max(started + seconds * number / jobs - time.monotonic(), 0))
        name, pods, children = f"j{number}", chance.randint(1, 2), chance.choice([0, 0, 1, 2, 3])
        options = {"each": chance.choice([1, 2, 4]), "seconds": chance.randint(1, 4)}
        if children:
            manifest = hyperjob(name, pods, children=children, **options)
        else:
            manifest = vcjob(name, pods, **options)
        persistently(lambda manifest=manifest: fleet.client.apply(manifest))
        expected |= dict.fromkeys([f"{name}-g-{n}" for n in range(children)] or [name], pods)


def disturb(lane, chance, done, tally):
    """Every kind of fault in turn, in a random order, and some for longer than a lease."""
    for name in itertools.cycle(chance.sample(list(lane), len(lane))):
        if done.wait(chance.uniform(1, 4)):
            return
        print(f"  {name}", file=sys.stderr)
        with lane[name]():
            time.sleep(chance.uniform(0.5, 8))
        tally[name] += 1


def workloads(fleet):
    return [
        job for kind in ("hj", "vcjob") for job in persistently(lambda k=kind: fleet.client.list(k))
    ]


def settle(condition):
    """The verdict is given whether or not things settle."""
    deadline = time.monotonic() + _DRAIN_SECONDS
    while not condition() and time.monotonic() < deadline:
        time.sleep(1)


def judge(fleet, jobs, expected):
    settle(lambda: all(job.status.conditions for job in workloads(fleet)))
    completed = sum(job.status.phase == "Completed" for job in workloads(fleet))
    members = fleet.members.values()
    made = Counter(j["metadata"]["name"] for m in members for j in m.history["Job"].all())
    pods = Counter(owner(pod) for m in members for pod in m.history["Pod"].all())
    ended = {
        job["metadata"]["name"]
        for member in members
        for job in member.list("Job")
        if job["status"]["state"]["phase"] == "Completed"
    }
    for job in workloads(fleet):
        persistently(lambda job=job: fleet.client.delete(job))

    def left():
        return [o["metadata"]["name"] for m in members for k in ("Job", "Pod") for o in m.list(k)]

    settle(lambda: not left())
    return {
        "not Completed on the hub": ["a job"] * (jobs - completed),
        "lost": sorted(expected.keys() - ended),
        "run twice": sorted(n for n, size in expected.items() if made[n] > 1 or pods[n] > size),
        "orphaned": sorted({*left(), *(made.keys() - expected.keys())}),
    }


def take_over(fleet, number):
    """The seconds from the leader's SIGKILL until a job applied after it is in its member."""
    fleet.wait_until_ready()
    leader, cluster = fleet.hubs.leader(), CLUSTERS[number % len(CLUSTERS)]
    started = time.monotonic()
    leader.kill()
    persistently(lambda: fleet.client.apply(hyperjob(f"after{number}", on=cluster, seconds=0)))
    until(lambda: fleet.members[cluster].get("Job", f"after{number}-g-0"))
    seconds = time.monotonic() - started
    leader.start()
    return seconds


def run(folder, jobs, seconds, seed):
    expected, tally, done = {}, Counter(), threading.Event()
    with running(folder) as fleet, ThreadPoolExecutor() as pool:
        lanes = [
            pool.submit(disturb, lane, random.Random(f"{seed}/{n}"), done, tally)
            for n, lane in enumerate(faults.lanes(fleet, random.Random(seed)))
        ]
        try:
            submit(fleet, jobs, seconds, random.Random(seed), expected)
        finally:
            done.set()
        for lane in lanes:
            lane.result()
        fleet.etcd.heal()
        verdict = judge(fleet, jobs, expected)
        times = [take_over(fleet, number) for number in range(5)]
        parts = [*fleet.hubs.all, *fleet.agents.values()]
        verdict["with a traceback"] = [p.log_path.name for p in parts if "Traceback" in p.log]
    print(f"{jobs} jobs, {len(expected)} children, {sum(expected.values())} pods; seed {seed}")
    print(f"{tally.total()} faults:", ", ".join(f"{n} {name}" for name, n in sorted(tally.items())))
    for what, names in verdict.items():
        print(f"{what}: {len(names)}", *names[:10])
    print("placing resumed after the leader's SIGKILL in", *(f"{t:.1f} s" for t in times))
    return not any(verdict.values()) and max(times) <= TAKE_OVER_SECONDS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=500)
    parser.add_argument("--seconds", type=float, default=240, help="over which they are applied")
    parser.add_argument("--seed", type=int, default=1)
    options, folder = parser.parse_args(), Path(tempfile.mkdtemp(prefix="hyperfed-chaos-"))
    print(f"Logs are in {folder} until the run has passed", file=sys.stderr)
    if not run(folder, options.jobs, options.seconds, options.seed):
        sys.exit("FAILED")
    shutil.rmtree(folder)


main()
