import pytest

from hyperfed_sandbox.standin.admission import check_new, check_update, with_defaults
from tests.sandbox.builders import pod_spec, task, vcjob

QUEUES = {"default": {"status": {"state": "Open"}}, "shut": {"status": {"state": "Closed"}}}


def stored(job):
    return job | {"spec": with_defaults(job["spec"])}


def test_defaults_fill_in_what_is_missing_and_keep_a_tasks_zero():
    spec = with_defaults(vcjob(task("", 3), task(minAvailable=0), plugins={"mpi": []})["spec"])
    assert [(t["name"], t["minAvailable"]) for t in spec["tasks"]] == [
        ("default0", 3),
        ("worker", 0),
    ]
    assert (spec["minAvailable"], spec["queue"], spec["schedulerName"]) == (3, "default", "volcano")
    assert sorted(spec["plugins"]) == ["mpi", "ssh", "svc"]


@pytest.mark.parametrize(
    ("job", "fault"),
    [
        (vcjob(queue="none"), "unable to find job queue"),
        (vcjob(queue="shut"), "shut is Closed"),
        (vcjob(tasks=[]), "needs a task"),
        (vcjob(task(), task()), "same name"),
        (vcjob(minAvailable=3), "total replicas"),
        (vcjob(task(minAvailable=3), minAvailable=1), "in task worker"),
        (vcjob(name="x" * 55), "more than 63"),
        (vcjob(plugins={"magic": []}), "plugin: magic"),
    ],
)
def test_a_new_job_is_refused(job, fault):
    [found] = check_new(stored(job), QUEUES)
    assert fault in found


@pytest.mark.parametrize(
    ("new", "allowed"),
    [
        (stored(vcjob(task(replicas=5), priorityClassName="high")), True),
        (stored(vcjob(minAvailable=3)), False),
        (stored(vcjob(task(spec=pod_spec(2)))), False),
        (stored(vcjob(task(), task("more"))), False),
        (stored(vcjob(queue="other")), False),
        (vcjob(), False),
    ],
)
def test_an_update_may_change_only_sizes_and_priority(new, allowed):
    assert (check_update(stored(vcjob()), new) == []) == allowed
