"""Tests which bundles the core downloads, keeps and sends, and what it reports meanwhile."""

from collections import Counter

import pytest

from hyperfed.bundles import delivery
from hyperfed.bundles.limits import MAX_ARCHIVE_BYTES
from hyperfed.v1.member_pb2 import MemberInfo
from hyperfed_agent.core.workdirs import cache, deliveries
from hyperfed_agent.core.workdirs.work import (
    PATIENCE_SECONDS,
    Bundle,
    Download,
    Evict,
    Failure,
    Gravity,
    Stop,
    Transfer,
)
from tests.agent.bench import Bench
from tests.agent.objects import CREATE, REMOVE, Work

RUNS, COMES = {"running": {}}, {"waiting": {"reason": "PodInitializing"}}
DONE = {"terminated": {"exitCode": 0}}


def bundle(number=0):
    return Bundle("default", f"sha256:{number:064x}")


class Rig(Bench):
    """A bench whose downloads and transfers last until a test ends them."""

    def restart(self, **options):
        self.running, self.evicted = [], []
        super().restart(**options)

    def deliver(self, work):
        if isinstance(work, Evict):
            self.evicted.append(work.bundle)
        elif isinstance(work, Stop):
            self.running.remove(work.work)
        else:
            assert work not in self.running
            self.running.append(work)

    def start(self, name="j", pods=1, number=0, state=RUNS):
        self.orders((work := Work(name)).order(CREATE), full=not self.core.in_touch)
        self.phase(work, "Running")
        for index in range(pods):
            self.init(work, index, state, number)
        return work

    def init(self, work, index, state, number=0):
        status = {"initContainerStatuses": [{"name": delivery.NAME, "state": state}]}
        self.watching = False
        ref = self.pod(work, index, "Running" if state is DONE else "Pending", status=status)
        variable = {"name": delivery.DIGEST_VARIABLE, "value": bundle(number).digest}
        self.objects[ref]["spec"]["initContainers"] = [{"name": delivery.NAME, "env": [variable]}]
        self.relist()
        return ref

    def end(self, work, failure=None, size=1000):
        self.running.remove(work)
        if isinstance(work, Download):
            self.core.deliveries.downloaded(work.bundle, size, failure, self.now)
        else:
            self.core.deliveries.transferred(work, failure, self.now)
        self.settle()

    def fail_for(self, seconds, failure):
        for _ in range(seconds):
            for work in list(self.running):
                self.end(work, failure)
            self.advance(1)

    def pods(self):
        return [work.pod for work in self.running if isinstance(work, Transfer)]

    def said(self, work):
        report = self.hub.child(work)
        return report.reason, report.message, self.hub.counts(work).get("faulty", 0)


@pytest.fixture
def rig():
    return Rig()


def test_the_download_overlaps_the_start_and_serves_every_pod(rig):
    work = rig.start(pods=2, state=COMES)
    assert rig.running == [Download(bundle())]
    rig.init(work, 0, RUNS)
    assert not rig.pods()
    rig.end(Download(bundle()))
    assert rig.pods() == ["j-worker-0"]
    rig.init(work, 0, DONE)
    rig.init(work, 1, RUNS)
    assert [each.pod for each in rig.running] == ["j-worker-1"]


def test_only_the_pods_status_proves_a_transfer(rig):
    rig.start()
    rig.end(Download(bundle()))
    rig.end(rig.running[0])
    rig.advance(deliveries.CONFIRM_SECONDS - 1)
    assert not rig.running
    rig.advance(1)
    assert rig.pods() == ["j-worker-0"]


def test_a_replaced_pod_gets_a_transfer_of_its_own(rig):
    work = rig.start()
    rig.end(Download(bundle()))
    [first] = rig.running
    rig.delete(rig.init(work, 0, RUNS))
    assert not rig.running
    rig.init(work, 0, RUNS)
    assert [each.pod_uid != first.pod_uid for each in rig.running] == [True]


def test_a_new_agent_checks_the_file_that_it_finds_and_evicts_the_others(rig):
    rig.start()
    rig.restart()
    rig.core.deliveries.found({bundle(1): 5})
    rig.settle()
    assert rig.running == [Download(bundle())]
    rig.advance(cache.KEEP_SECONDS)
    assert rig.evicted == [bundle(1)]


def test_a_slow_delivery_is_explained_and_is_no_fault(rig):
    work = rig.start(pods=2)
    assert rig.said(work) == ("", "", 0)
    rig.advance(3600)
    waiting = "2 pods wait for the workdir; the agent is downloading it"
    assert rig.said(work) == (delivery.PENDING, waiting, 0)
    rig.end(Download(bundle()))
    assert rig.said(work) == (delivery.PENDING, waiting.replace("downloading", "unpacking"), 0)
    for index in range(2):
        rig.init(work, index, DONE)
    assert rig.said(work) == ("", "", 0)


@pytest.mark.parametrize("downloaded", [False, True])
def test_a_failure_becomes_a_fault_if_it_lasts_and_passes_if_a_try_works(rig, downloaded):
    work = rig.start()
    if downloaded:
        rig.end(Download(bundle()))
    rig.fail_for(PATIENCE_SECONDS - 5, Failure("no luck"))
    again = "1 pod waits for the workdir; trying again for pod j-worker-0: no luck"
    assert rig.said(work) == (delivery.PENDING, again, 0)
    rig.fail_for(10, Failure("no luck"))
    assert rig.said(work)[::2] == (delivery.UNDELIVERED, 1)
    rig.advance(5)
    rig.end(rig.running[0])
    assert rig.said(work)[::2] == (delivery.PENDING, 0)


@pytest.mark.parametrize("down", ["hub", "API server"])
def test_an_outage_does_not_use_up_the_patience(rig, down):
    work = rig.start()
    if down == "hub":
        rig.core.disconnected()
    else:
        rig.end(Download(bundle()))
        rig.core.member_changed(MemberInfo(trouble="down"), True)
    rig.fail_for(3 * PATIENCE_SECONDS, Failure("unreachable"))
    assert rig.said(work)[::2] == (delivery.PENDING, 0)


@pytest.mark.parametrize(
    "state",
    [
        {"terminated": {"exitCode": 128, "message": 'exec: "sh": executable file not found in'}},
        {
            "waiting": {
                "reason": "CreateContainerError",
                "message": "executable file `sh` not found",
            }
        },
    ],
)
def test_an_image_without_a_shell_is_named(rig, state):
    message = "pod j-worker-0 can't get its workdir: its image has no sh"
    assert rig.said(rig.start(state=state)) == (delivery.UNSUITED_IMAGE, message, 1)
    assert not rig.running


def test_a_final_failure_is_reported_at_once(rig):
    work = rig.start()
    rig.end(Download(bundle()))
    rig.end(rig.running[0], Failure("its image has no tar", Gravity.FINAL))
    assert rig.said(work)[::2] == (delivery.UNSUITED_IMAGE, 1)


def test_a_file_in_doubt_is_checked_before_it_is_sent_again(rig):
    rig.start()
    rig.end(Download(bundle()))
    rig.end(rig.running[0], Failure("crc error", doubts_file=True))
    rig.advance(5)
    assert rig.running == [Download(bundle())]


def test_bundles_and_then_their_jobs_share_the_transfers(rig):
    rig.start("large", pods=20)
    rig.start("twin", pods=20)
    rig.end(Download(bundle()))
    assert Counter(each.attempt.child for each in rig.running) == {"large": 4, "twin": 4}
    rig.start("other", pods=20, number=1)
    rig.end(Download(bundle(1)))
    assert len(rig.running) == deliveries.TRANSFERS
    for _ in range(4):
        rig.end(rig.running[0])
    assert Counter(each.bundle for each in rig.running) == {bundle(): 6, bundle(1): 6}


def test_a_removed_job_stops_its_work_and_its_bundle_goes_later(rig):
    first, second = rig.start(), rig.start("k", number=1)
    rig.end(Download(bundle()))
    rig.orders(first.order(REMOVE), second.order(REMOVE))
    assert (rig.running, rig.evicted) == ([], [bundle(1)])
    rig.advance(cache.KEEP_SECONDS)
    assert bundle() in rig.evicted


def test_a_full_cache_gives_room_only_to_a_more_urgent_bundle(rig):
    fitting = cache.CACHE_BYTES // MAX_ARCHIVE_BYTES
    works = [rig.start(f"j{n}", number=n, state=COMES) for n in range(fitting + 2)]
    assert len(rig.running) == cache.DOWNLOADS
    while rig.running:
        rig.end(rig.running[0], size=MAX_ARCHIVE_BYTES)
    assert not rig.evicted
    rig.init(works[-1], 0, RUNS, fitting + 1)
    assert (rig.running, rig.evicted) == ([Download(bundle(fitting + 1))], [bundle(0)])
    rig.init(works[3], 0, DONE, 3)
    assert rig.evicted == [bundle(0), bundle(3)]
