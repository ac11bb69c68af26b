"""Tests `hyperfed logs`, through the agents and the members' real pod-log API."""

import subprocess
import threading
import time
from collections import Counter
from contextlib import closing

import pytest

from hyperfed import errors
from hyperfed_sandbox.standin.node.kubelet import EXIT_CODE, RUN_SECONDS
from hyperfed_sandbox.standin.node.output import OUTPUT, OUTPUT_TIMES
from tests.e2e.builders import gang, group, hyperjob, tfjob, tuned, vcjob
from tests.e2e.command import HYPERFED
from tests.e2e.test_flows import finish, flow, running, step, template
from tests.support import until

STARTED, DONE = "main started (simulated)", "main exited with code 0"
WEST, EAST = "llm-a-0-worker-0", "llm-b-0-worker-0"


def split(**options):
    return gang("llm", group("a", on="west", **options), group("b", on="east", **options))


def texts(fed, job, **options):
    return [line.text for line in fed.hub.logs(job, **options)]


def fail(member, pod, last_words, code=3):
    marks = {OUTPUT: last_words, RUN_SECONDS: "0", EXIT_CODE: str(code)}
    member.patch("Pod", pod, {"metadata": {"annotations": marks}})


class Follower:
    def __init__(self, fed, job, **options):
        self.lines, self.notes, self._error = [], [], None
        batches = fed.hub.log_batches(job, follow=True, **options)
        self._thread = threading.Thread(target=self._read, args=[batches], daemon=True)
        self._thread.start()

    def _read(self, batches):
        try:
            for lines, note, _ in batches:
                self.lines += lines
                self.notes += [note] if note else []
        except Exception as error:
            self._error = error

    def sees(self, text, times=1):
        until(lambda: [line.text for line in self.lines].count(text) >= times)

    def end(self):
        until(lambda: not self._thread.is_alive())
        assert not self._error
        return [line.text for line in self.lines]


def test_following_covers_each_cluster_and_ends_with_the_job(fed):
    job = fed.apply(split())
    words = [*HYPERFED, "--config", str(fed.box.config), "logs", "-f", "hj/llm"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as command:
        try:
            seen = {command.stdout.readline(), command.stdout.readline()}
            assert seen == {f"[west/{WEST}] {STARTED}\n", f"[east/{EAST}] {STARTED}\n"}
            fed["east"].annotate_pods("llm-b-0", {OUTPUT: "1%\r\x1b[32mloss\x1b[0m \x1b]0;x\a"})
            line = command.stdout.readline()
            assert line.startswith(f"[east/{EAST}] loss ")
            assert line.rstrip().isprintable()
            fed.finish(job)
            rest = command.communicate(timeout=60)[0]
        finally:
            command.kill()
    assert command.returncode == 0
    assert sorted(rest.splitlines()) == [f"[east/{EAST}] {DONE}", f"[west/{WEST}] {DONE}"]

    assert texts(fed, job, tail=1) == [DONE, DONE]
    assert texts(fed, job, tail=0) == []
    for choice in ({"child": "a"}, {"child": "llm-a-0", "task": "worker"}, {"pod": WEST}):
        assert texts(fed, job, **choice, since=600) == [STARTED, DONE]
    for choice, said in (
        ({"child": "c"}, "no child c; it has a, b, llm-a-0"),
        ({"task": "ps"}, "no task ps; it has worker"),
        ({"pod": "nope"}, f"llm-a-0 has pods {WEST}"),
        ({"container": "nope", "follow": True}, "with containers main"),
    ):
        with pytest.raises(errors.NotFoundError, match=said):
            texts(fed, job, **choice)


@pytest.mark.long
def test_the_first_failure_outlives_its_pod_and_the_hub(fed):
    # With its second pod running, the child is in breach, and doesn't end as Failed.
    groups = group("a", 2, on="west"), group("b", on="east")
    job = fed.start(tuned(gang("llm", *groups), termination_delay="0s"))
    follower = Follower(fed, job, tail=0)
    fed["east"].annotate_pods("llm-b-0", {OUTPUT: "fine"})
    fail(fed["west"], WEST, "Traceback\nCUDA out of memory")
    [failure] = until(lambda: fed.hub.failures(job))
    assert (failure.source.pod, failure.source.cluster, failure.exit_code) == (WEST, "west", 3)
    assert failure.lines == (STARTED, "Traceback", "CUDA out of memory", "main exited with code 3")

    follower.sees(STARTED)
    until(lambda: any(line.source.attempt == 2 for line in follower.lines))
    fed.restart("hub")
    assert fed.hub.failures(job) == [failure]
    assert texts(fed, job, previous=True) == list(failure.lines)
    assert texts(fed, job, attempt=1, pod=WEST) == list(failure.lines)
    assert texts(fed, job, previous=True, tail=1) == ["main exited with code 3"]
    assert "CUDA out of memory" not in texts(fed, job)
    described = fed.cli("describe", "hj/llm").stdout
    assert f"First failure: container main of pod {WEST} exited with code 3" in described
    assert "  | CUDA out of memory\n" in described
    fed.hub.delete(job)
    follower.end()
    assert follower.notes[-1] == "hyperjob/llm was deleted"


@pytest.mark.long
def test_following_loses_and_repeats_nothing_across_restarts(fed):
    job = fed.start(vcjob("one"))
    [cluster] = fed.running(job).values()
    follower = Follower(fed, job)
    follower.sees(STARTED)
    parts = ["hub", f"agent/{cluster}"]
    for part in parts:
        fed.box.kill(part)
        fed[cluster].annotate_pods("one", {OUTPUT: f"without {part}"})
        fed.revive()
        follower.sees(f"without {part}")
    fed.finish(job)
    assert follower.end() == [STARTED, *(f"without {part}" for part in parts), DONE]
    assert fed.cli("logs", "vcjob", "one", "--tail", "1").stdout == f"{DONE}\n"


@pytest.mark.long
def test_an_absent_cluster_is_named_and_the_others_are_shown(fed):
    fed.start(split())
    fed.box.kill("agent/west")
    until(lambda: fed.hub.get("cluster", "west").status.phase != "Ready")
    done = fed.cli("logs", "hj/llm", status=1)
    assert done.stdout == f"[east/{EAST}] {STARTED}\n"
    assert "llm-a-0: the agent of west isn't connected" in done.stderr


@pytest.mark.long
def test_a_flood_to_a_reader_that_stands_still_holds_up_no_report(fed):
    count, line = 40_000, "x" * 200
    job = fed.start(hyperjob("loud", 4, on="west", marks={OUTPUT: line, OUTPUT_TIMES: str(count)}))
    with closing(fed.hub.logs(job, follow=True)) as lines:
        seen = Counter([next(lines).text])
        started = time.monotonic()
        fed.settle()
        fed.finish(job)
        print(f"two jobs ended in {time.monotonic() - started:.2f} s")
        started = time.monotonic()
        seen.update(line.text for line in lines)
        print(f"the rest took {time.monotonic() - started:.2f} s")
    assert seen == {STARTED: 4, line: 4 * count, DONE: 4}


@pytest.mark.long
def test_a_flow_is_followed_from_step_to_step(fed):
    job = fed.apply(template("t"), flow(step("a"), step("b", "a")))
    whole, second = Follower(fed, job), Follower(fed, job, step="b")
    for count, name in enumerate(("f-a", "f-b"), 1):
        running(fed, name)
        whole.sees(STARTED, count)
        finish(fed, name)
    assert Counter(whole.end()) == {STARTED: 2, DONE: 2}
    assert second.end() == [STARTED, DONE]
    assert {line.source.step for line in second.lines} == {"b"}
    assert second.notes == ["waiting for jobflow/f to start"]


@pytest.mark.long
def test_a_role_of_another_kind_and_a_container_that_restarts(fed):
    manifest = tfjob("tf", "west-0")
    manifest["spec"]["tfReplicaSpecs"]["Worker"]["restartPolicy"] = "OnFailure"
    job = fed.start(manifest)
    assert [line.source.pod for line in fed.hub.logs(job, task="PS")] == ["tf-ps-0"]
    fail(fed["west"], "tf-worker-1", "boom")
    first = until(lambda: fed.hub.failures(job))[0]
    assert (first.source.task, first.restarts) == ("worker", 0)
    assert first.lines[-2:] == ("boom", "tensorflow exited with code 3")
