"""The stand-in for JobSet creates, restarts and ends batch Jobs as its controller does."""

from hyperfed_sandbox.standin.objects import header_of
from hyperfed_sandbox.standin.trainer.conditions import holds
from hyperfed_sandbox.standin.trainer.jobsets import reconcile_jobset
from tests.sdk.manifests.trainjobs import step


class Controller:
    def __init__(self, *jobs, **spec):
        metadata = {"name": "j", "namespace": "ns", "uid": "1"}
        spec = {"replicatedJobs": list(jobs), **spec}
        self.jobset, self.objects = header_of("JobSet") | {"metadata": metadata, "spec": spec}, {}
        self.settle()

    @property
    def jobs(self):
        return {name: obj for (kind, name), obj in self.objects.items() if kind == "BatchJob"}

    def settle(self):
        def plan():
            jobs = list(self.jobs.values())
            return reconcile_jobset(self.jobset, jobs, lambda *key: self.objects.get(key), 0)

        while writes := [write for each in plan().steps for write in each]:
            for write in writes:
                key = write.kind, write.obj["metadata"]["name"]
                if write.verb == "status":
                    self.jobset = write.obj
                elif write.verb == "delete":
                    del self.objects[key]
                else:
                    self.objects[key] = write.obj
                    write.obj["spec"].setdefault("parallelism", 1)

    def end(self, name, outcome):
        self.jobs[name]["status"] = {"conditions": [{"type": outcome, "status": "True"}]}
        self.settle()


def test_a_job_waits_for_the_one_it_depends_on_and_the_last_completes_the_set():
    controller = Controller(step("fetch"), step("train", after={"fetch": "Complete"}))
    assert list(controller.jobs) == ["j-fetch-0"]
    controller.end("j-fetch-0", "Complete")
    assert not holds(controller.jobset, "Completed")
    controller.end("j-train-0", "Complete")
    assert holds(controller.jobset, "Completed")


def test_the_success_of_its_target_ends_the_other_jobs():
    policy = {"operator": "All", "targetReplicatedJobs": ["launcher"]}
    controller = Controller(step("node"), step("launcher"), successPolicy=policy)
    controller.end("j-launcher-0", "Complete")
    assert (holds(controller.jobset, "Completed"), list(controller.jobs)) == (
        True,
        ["j-launcher-0"],
    )


def test_a_failure_restarts_all_jobs_until_the_limit():
    controller = Controller(step("a"), step("b"), failurePolicy={"maxRestarts": 1})
    controller.end("j-a-0", "Failed")
    labels = [job["metadata"]["labels"] for job in controller.jobs.values()]
    assert [each["jobset.sigs.k8s.io/restart-attempt"] for each in labels] == ["1", "1"]
    controller.end("j-b-0", "Failed")
    assert holds(controller.jobset, "Failed")
