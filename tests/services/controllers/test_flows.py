"""Tests flows on a real hub and etcd, judged by what the members were told to create."""

import signal

import pytest

from hyperfed import errors
from hyperfed_services.store import format as fmt
from tests.sdk.manifests.builders import job_template, jobflow, step, task, vcjob, with_metadata
from tests.services.agents import ScriptedAgent
from tests.services.objects import names
from tests.services.roaming import hyperfed
from tests.support import until


def template(name="t", gpus=1, pods=1, **spec):
    return job_template(name, task(replicas=pods, gpus=gpus), **spec)


def of_t(name, *targets, **fields):
    return step(name, *targets, template="t", **fields)


def chain(letters, **spec):
    steps = [of_t(name, *letters[max(n - 1, 0) : n]) for n, name in enumerate(letters)]
    return jobflow(*steps, name="f", **spec)


def status(client, name="f"):
    return client.get("jobflow", name).to_dict()["status"]


def phases(client, name="f"):
    return {entry["name"]: entry["phase"] for entry in status(client, name)["steps"]}


def waiting(client):
    return status(client).get("waiting", {}).get("message", "")


def ended(client, name="f"):
    client.wait("jobflow", name, condition="Finished", timeout=30)
    return status(client, name)


def finish(agent, job, phase="Completed"):
    until(lambda: job in agent.running)
    agent.finish(phase, only=job)


def flow_keys(hub):
    return [k for k in hub.stored_keys() if k.startswith((fmt.key("flows"), fmt.key("steps")))]


def test_a_diamond_runs_in_order_and_delete_leaves_no_job(hub, client, member):
    west = member("west")
    steps = of_t("a"), of_t("b", "a"), of_t("c", "a"), of_t("d", "b", "c")
    client.apply(template(), jobflow(*steps, name="f", jobRetainPolicy="delete"))
    until(lambda: status(client).get("runningJobs") == ["f-a"])
    assert status(client)["next"] == ["b", "c"]
    assert west.manifests["f-a"]["metadata"]["labels"]["volcano.sh/createdByJobFlow"] == "default.f"
    finish(west, "f-a")
    until(lambda: west.running == ["f-b", "f-c"])
    west.finish()
    finish(west, "f-d")
    assert ended(client)["state"] == {"phase": "Succeed"}
    until(lambda: not client.list("vcjob"))
    final, jobs = status(client), ["f-a", "f-b", "f-c", "f-d"]
    assert final["completedJobs"] == sorted(west.created) == jobs
    history = final["jobStatusList"][0]["runningHistories"]
    assert [entry["state"] for entry in history] == ["Pending", "Running", "Completed"]
    assert final["conditions"]["f-d"]["taskStatusCount"] == {"worker": {"phase": {"Succeeded": 1}}}
    assert client.get("jt", "t").to_dict()["status"] == {"jobDependsOnList": jobs}
    client.delete("jobflow", "f")
    until(lambda: not flow_keys(hub))


@pytest.mark.parametrize(
    ("end", "field"),
    [("Failed", "failedJobs"), ("Terminated", "terminatedJobs")],
)
def test_after_any_bad_end_the_rest_is_skipped_and_the_flow_ends(client, member, end, field):
    west = member("west")
    client.apply(template(), chain("abc"))
    finish(west, "f-a", end)
    final = ended(client)
    assert (final["phase"], final[field]) == ("Failed", ["f-a"])
    assert phases(client) == {"a": "Failed", "b": "Skipped", "c": "Skipped"}


def test_a_flow_waits_for_a_step_that_is_aborted_in_its_member(client, member):
    west = member("west")
    client.apply(template(), chain("ab"))
    finish(west, "f-a", "Aborted")
    until(lambda: phases(client) == {"a": "Suspended", "b": "Waiting"})
    assert status(client)["unKnowJobs"] == ["f-a"]


def test_retry_runs_only_what_did_not_succeed(client, member):
    west = member("west")
    client.apply(
        template(), jobflow(of_t("a"), of_t("b", "a", retries=1), of_t("c", "b"), name="f")
    )
    with pytest.raises(errors.InvalidError, match="hasn't ended"):
        client.retry("jobflow", "f")
    finish(west, "f-a")
    finish(west, "f-b", "Failed")
    finish(west, "f-b", "Failed")
    assert ended(client)["steps"][1]["retries"] == 1
    edit = jobflow(of_t("a", retries=2), of_t("b", "a"), of_t("c", "b"), name="f")
    with pytest.raises(errors.InvalidError, match="the step a has completed"):
        client.apply(edit)
    assert client.retry("jf/f").status.run == 2
    finish(west, "f-b")
    finish(west, "f-c")
    assert [entry["run"] for entry in ended(client)["steps"]] == [1, 2, 2]
    assert west.created == ["f-a", "f-b", "f-b", "f-b", "f-c"]
    with pytest.raises(errors.InvalidError, match="has succeeded; `hyperfed rerun`"):
        client.retry("jf/f")
    with pytest.raises(errors.InvalidError, match="only a jobflow"):
        client.retry("vcjob/f-a")


def test_two_flows_share_templates_and_not_jobs(client, member):
    west = member("west")
    client.apply(template(), chain("ab"), with_metadata(chain("ab"), name="g"))
    finish(west, "f-a")
    finish(west, "f-b")
    assert ended(client)["completedJobs"] == ["f-a", "f-b"]
    assert phases(client, "g")["b"] == "Waiting"
    client.delete("jobflow", "g")
    until(lambda: names(client.list("vcjob")) == ["f-a", "f-b"] and not west.running)


def test_a_flow_says_what_it_waits_for_writes_nothing_and_goes_on(hub, client, member):
    west = member("west")
    client.apply(chain("ab"), vcjob(task(gpus=64), name="f-b"))
    assert waiting(client) == "a: waits for JobTemplate t to be applied"
    assert not flow_keys(hub)
    client.apply(template())
    finish(west, "f-a")
    until(lambda: "vcjob f-b exists and isn't this flow's" in waiting(client))
    client.apply(template(gpus=16))
    client.delete("vcjob", "f-b")
    until(lambda: phases(client)["b"] == "Pending")
    assert waiting(client) == "b: " + client.get("vcjob", "f-b").status.waiting.message


def test_suspend_stops_the_running_step_and_resume_goes_on(client, member):
    west = member("west")
    client.apply(template(), chain("ab"))
    until(lambda: west.running)
    client.suspend("jobflow", "f")
    until(lambda: not west.running and phases(client)["a"] == "Suspended")
    assert status(client)["phase"] == "Suspended"
    client.resume("jobflow", "f")
    finish(west, "f-a")
    finish(west, "f-b")
    assert ended(client)["phase"] == "Completed"


def test_a_step_runs_beside_another_as_planned(client, member):
    west, east = member("west", nodes=4), member("east", nodes=1)
    steps = of_t("a", clusterNames=["east"]), of_t("b", "a", sameClusterAs="a"), step("c", "b")
    objects = template(gpus=8), jobflow(*steps, name="f")
    plans = client.plan(*objects)
    assert [[child.cluster for child in plan.children] for plan in plans] == [
        ["east"],
        ["east"],
        [],
    ]
    assert plans[2].message == "waits for JobTemplate c to be applied"
    client.apply(*objects)
    finish(east, "f-a")
    finish(east, "f-b")
    assert not west.created


def test_a_split_step_repeats_and_a_branch_handles_its_failure(client, member):
    west, east = member("west", nodes=1), member("east", nodes=1)
    steps = of_t("a", replicas=2, repeat=2), of_t("b", "a"), of_t("c", "a", when="Failed")
    client.apply(template(gpus=8), jobflow(*steps, name="f"))
    for end in ("Completed", "Failed"):
        until(lambda: west.running and east.running)
        west.finish()
        east.finish(end)
    until(lambda: "f-c" in west.running + east.running)
    west.finish()
    east.finish()
    final = ended(client)
    assert (final["phase"], final["reason"]) == ("Completed", "FailureHandled")
    assert phases(client) == {"a": "Failed", "b": "Skipped", "c": "Completed"}
    assert (final["steps"][0]["clusters"], final["steps"][0]["round"]) == (["east", "west"], 2)


def test_a_flow_that_is_deleted_and_applied_again_starts_afresh(client, member):
    west = member("west")
    client.apply(template(), chain("ab"))
    finish(west, "f-a")
    until(lambda: west.running == ["f-b"])
    client.delete("jobflow", "f")
    client.apply(chain("ab"))
    until(lambda: west.running == ["f-a"])
    client.apply(jobflow(of_t("c"), name="f"), restart=True)
    until(lambda: west.running == ["f-c"])
    west.finish()
    assert ended(client)["completedJobs"] == ["f-c"]


def test_neither_ttl_nor_deletion_runs_a_step_again(client, member):
    west = member("west")
    client.apply(template(ttlSecondsAfterFinished=0), chain("abc"))
    finish(west, "f-a")
    until(lambda: "f-b" in west.running)
    client.delete("vcjob", "f-a")
    with pytest.raises(errors.InvalidError, match="the step b can't be removed while it runs"):
        client.apply(chain("a"))
    client.delete("vcjob", "f-b")
    assert "b failed (its job was deleted before it ended)" in ended(client)["message"]
    assert phases(client) == {"a": "Completed", "b": "Failed", "c": "Skipped"}
    assert west.created == ["f-a", "f-b"]


def test_a_patch_that_does_not_fit_a_stored_template_is_refused(client):
    client.apply(template())
    patch = {"jobSpec": {"tasks": [{"name": "wroker", "replicas": 3}]}}
    with pytest.raises(errors.InvalidError, match="the template has no task"):
        client.apply(jobflow(of_t("a", patch=patch)))


@pytest.mark.long
def test_killing_the_hub_around_every_step_neither_repeats_nor_skips_one(own_hub):
    hub, letters = own_hub(), "abcde"
    west = ScriptedAgent(hub, "west").connect().ready()
    hub.client.apply(template(ttlSecondsAfterFinished=0), chain(letters, jobRetainPolicy="delete"))
    for writes, letter in enumerate(letters):
        until(lambda: west.running == [f"f-{letter}"])  # noqa: B023
        revision = hub.revision + writes
        west.finish()
        until(lambda: hub.revision >= revision)  # noqa: B023
        hub.stop()
        hub.start()
        west.connect()
    assert ended(hub.client)["phase"] == "Completed"
    assert west.created == [f"f-{letter}" for letter in letters]
    west.close()


@pytest.mark.long
def test_a_restored_flow_is_held_and_adopts_the_steps_that_ran_since(own_hub, tmp_path):
    hub, file = own_hub(), tmp_path / "backup"
    west = ScriptedAgent(hub, "west").connect().ready()
    hub.client.apply(template(), chain("abcd"))
    until(lambda: west.running)
    hub.client.backup(file)
    finish(west, "f-a")
    finish(west, "f-b")
    until(lambda: west.running == ["f-c"])
    hub.stop(signal.SIGTERM)
    assert hyperfed("restore", file, "--data-dir", hub.folder, "--force").returncode == 0
    hub.start()
    west.connect()
    until(lambda: waiting(hub.client).startswith("b: the flow was restored"))
    hub.client.resume("jobflow", "f")
    until(lambda: phases(hub.client)["c"] == "Running")
    finish(west, "f-c")
    finish(west, "f-d")
    assert ended(hub.client)["phase"] == "Completed"
    assert west.created == ["f-a", "f-b", "f-c", "f-d"]
    west.close()


@pytest.mark.long
def test_retention_removes_finished_steps_and_flows_and_repeats_none(own_hub):
    hub = own_hub("--retention", "1s")
    west = ScriptedAgent(hub, "west").connect().ready()
    hub.client.apply(template(), chain("ab"))
    finish(west, "f-a")
    until(lambda: names(hub.client.list("vcjob")) == ["f-b"])
    finish(west, "f-b")
    until(lambda: not hub.client.list("jobflow") and not flow_keys(hub))
    assert west.created == ["f-a", "f-b"]
    west.close()
