"""The hub and the members write nothing while nothing changes."""

import time

from tests.e2e.builders import hyperjob, queue
from tests.e2e.member import revision
from tests.support import until

LONGER_THAN_A_HEARTBEAT = 6


def test_idle_clusters_and_running_and_waiting_work_write_nothing(fed):
    running = fed.start(queue("tight", 8), hyperjob("runs", on="north", queue="tight"))
    fed["east"].refuse("barred-g-0", "not in east")
    waiting = fed.hub.apply(
        hyperjob("over-quota", queue="tight"),
        hyperjob("no-room", 8, on="north"),
        hyperjob("never", 17),
        hyperjob("barred", on="east"),
    )
    for job in waiting:
        fed.waiting(job)
    fed.waiting(waiting[-1], "not in east")

    def writes():
        return fed.store_revision(), revision(fed["north"].get("Job", "runs-g-0"))

    def still_for(seconds):
        before, end = writes(), time.monotonic() + seconds
        while time.monotonic() < end:
            # Reading computes ages, positions and reasons, and must store none of them.
            assert all(fed.status(job).waiting for job in waiting)
            time.sleep(0.5)
        return writes() == before

    until(lambda: still_for(1.5), timeout=15)
    assert still_for(LONGER_THAN_A_HEARTBEAT)
    before = fed.store_revision()
    fed.finish(running)
    assert fed.store_revision() > before
