"""Tests the commands on an array."""

import orjson

from tests.services.controllers.test_arrays import array
from tests.services.objects import job
from tests.support import until


def test_plan_says_how_many_tasks_would_start(offline, write):
    for text, gpus, children, words in (
        ("0-99", 8, 3, "3 of 100 tasks would start now; the next: "),
        ("0-99%2", 8, 2, "2 of 100 tasks would start now, which is its limit"),
        ("0-99999", 0, 64, "at least 64 of 100000 tasks would start now"),
        ("5-6", 8, 2, ""),
    ):
        write("a.yaml", array(text, job("sweep", gpus=gpus)))
        out = offline("plan -f a.yaml --fleet fleet.yaml -o json").out
        [plan] = orjson.loads(out)["workloads"]
        assert (plan["name"], plan["placed"], len(plan["children"])) == ("sweep", True, children)
        assert plan["message"].startswith(words)
    pod = plan["children"][1]["manifest"]["spec"]["tasks"][0]["template"]["spec"]
    assert {"name": "HYPERFED_ARRAY_INDEX", "value": "6"} in pod["containers"][0]["env"]
    assert "one task of an array of 2" in offline("tree -f a.yaml").out


def test_a_job_beside_an_array_is_planned_behind_its_first_tasks_only(offline, write):
    write("a.yaml", array("0-99", job("sweep", gpus=4)), job("other", gpus=4))
    out = offline("plan -f a.yaml --fleet fleet.yaml -o json").out
    plans = [(plan["name"], len(plan["children"])) for plan in orjson.loads(out)["workloads"]]
    assert plans == [("sweep", 5), ("other", 1)]


def test_an_array_is_one_row_and_its_tasks_are_shown_when_asked_for(cli, client, member, write):
    west = member("west")
    write("a.yaml", array("0-2", job("sweep", gpus=8)))
    assert "2 of 3 tasks would start now" in cli("plan -f a.yaml").out
    cli("apply -f a.yaml")
    events = client.watch("hj")
    assert next(events).type == "ADDED"
    until(lambda: client.get("hj/sweep").status.array.running == 2)
    [_, row] = cli("get hj").out.splitlines()
    assert "0 succeeded, 0 failed, 2 running, 1 waiting" in row
    assert len(cli("get hj -l hyperfed.io/array-name=sweep").rows) == 1 + 3
    assert "Waiting: #1 in queue default" in cli("describe hj/sweep").out
    assert "Running" in cli("describe hj/sweep_1").out
    assert "sweep-1-" in cli("tree hj/sweep").out
    assert "is placed already" in cli("plan -f a.yaml").out
    assert "has no index 3; it has 0-2" in cli("logs hj/sweep --index 3", status=1).err

    west.finish("Failed")
    until(lambda: west.running)
    west.finish()
    assert "2 of 3 tasks failed: 0-1" in cli("wait hj/sweep", status=1).err
    assert "`hyperfed retry hyperjob sweep`" in cli("describe hj/sweep").out
    assert cli("retry hj --all").out == "hyperjob/sweep retried as run 2\n"
    until(lambda: len(west.running) == 2)
    west.finish()
    cli("wait hj/sweep")
    cli("delete hj/sweep")
    for event in events:
        assert event.resource.name == "sweep"
        if event.type == "DELETED":
            break
    events.close()
