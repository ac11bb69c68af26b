"""Tests flows, as the commands show and steer them."""

import json

import pytest

from hyperfed_cli.printers.graph import draw_graph
from tests.sdk.manifests.builders import job_template, jobflow, step
from tests.support import until

PIPELINE = jobflow(
    step("prepare", template="t", clusterNames=["east"]),
    step("train", "prepare", template="t", retries=1, clusterNames=["west"]),
    step("test", "train", template="t", sameClusterAs="train"),
    step("tidy", "prepare", template="t", when="Failed"),
)
TEMPLATE = job_template("t")


def row(result, name):
    """The words after the step's name, whatever is drawn before it."""
    return next(words[words.index(name) + 1 :] for words in result.rows if _first(words) == name)


def _first(words):
    return next((word for word in words if word[0].isalpha()), "")


@pytest.mark.parametrize(
    ("dependents", "drawing"),
    [
        ({"a": "b", "b": "cd", "c": "e", "d": "e", "e": ""}, ["●", "●─╮", "● │", "├─●", "●"]),
        ({"a": "c", "b": "d", "c": "", "d": ""}, ["●", "│ ●", "● │", "  ●"]),
        ({"a": "bcd", "b": "d", "c": "", "d": ""}, ["●─┬─╮", "●─│─┤", "  ● │", "    ●"]),
    ],
)
def test_a_graph_has_a_line_for_each_step(dependents, drawing):
    assert [line.rstrip() for line in draw_graph(list(dependents), dependents)] == drawing
    assert all(map(str.isascii, draw_graph(list(dependents), dependents, plain=True)))


def test_a_graph_too_wide_to_read_is_left_out():
    dependents = {"a": [f"b{n}" for n in range(13)]} | {f"b{n}": [] for n in range(13)}
    assert draw_graph(list(dependents), dependents) == [""] * 14


def test_a_file_gives_the_tree_and_the_plan(offline, write):
    write("flow.yaml", PIPELINE, TEMPLATE)
    tree = offline("tree -f flow.yaml")
    assert row(tree, "demo") == ["JobFlow", "8", "8", "next:", "prepare"]
    assert row(tree, "tidy") == ["Job", "2", "2", "prepare", "(on", "failure)"]
    plans = json.loads(offline("plan -f flow.yaml --fleet fleet.yaml -o json").out)["workloads"]
    clusters = {plan["name"]: plan["children"][0]["cluster"] for plan in plans}
    assert [clusters[f"demo-{s}"] for s in ("prepare", "train", "test")] == ["east", "west", "west"]
    text = offline("plan -f flow.yaml --fleet fleet.yaml").out
    assert "vcjob/demo-tidy would start after prepare (on failure)\n" in text
    assert "needs the template t" in offline("tree -f", write("bare.yaml", PIPELINE)).out


def test_a_flow_is_followed_suspended_and_retried(cli, client, member, write):
    west, east = member("west"), member("east")

    def finish(agent, name, phase="Completed"):
        until(lambda: agent.running == [f"demo-{name}"])
        agent.finish(phase)

    cli("apply -f", write("flow.yaml", PIPELINE))
    assert "Waiting: prepare: waits for JobTemplate t" in cli("describe jf demo").out
    cli("apply -f", write("template.yaml", TEMPLATE))
    cli("wait -f flow.yaml --for=condition=Running --timeout=30s")
    assert cli("get jf").rows[1][:5] == ["demo", "Running", "0/4", "prepare", "train,tidy"]
    assert cli("get jt").rows[1][:4] == ["t", "1", "2", "demo-prepare"]
    assert "only a failed flow can be retried" in cli("retry jf demo", status=1).err
    assert cli("retry jf --all").err == "No matching flow or array has failed.\n"
    assert "only a jobflow" in cli("retry vcjob demo-prepare", status=1).err

    assert cli("suspend jf demo").out == "jobflow/demo suspended\n"
    until(lambda: not east.running)
    assert cli("resume -f flow.yaml").out == "jobflow/demo resumed\n"
    finish(east, "prepare")
    finish(west, "train", "Failed")
    finish(west, "train", "Failed")
    assert "ended Failed: train failed" in cli("wait jf demo --timeout=30s", status=1).err

    described = cli("describe jf demo")
    phase, clusters, _, retries, after, *_ = row(described, "train")
    assert (phase, clusters, retries, after) == ("Failed", "west", "1/1", "prepare")
    assert row(described, "test") == ["Skipped", "-", "-", "0", "train", "train", "failed"]
    assert "hyperfed retry jobflow demo" in described.out

    assert cli("retry jf demo").out == "jobflow/demo retried as run 2\n"
    finish(west, "train")
    until(lambda: "Running" in row(cli("tree jf demo"), "test"))
    [root] = json.loads(cli("tree jf demo -o json").out)["workloads"]
    steps = {node["name"]: node for node in root["children"]}
    assert (steps["test"]["cluster"], steps["test"]["ready"]) == ("west", 2)
    assert (steps["prepare"]["status"], steps["tidy"]["status"]) == (["Completed"], ["Skipped"])
    assert steps["train"]["durationSeconds"] >= steps["train"]["retries"] == 0
    finish(west, "test")
    assert "3/4 steps" in cli("wait jf demo --timeout=30s").err
    assert client.get("jf", "demo").to_dict()["status"]["state"] == {"phase": "Succeed"}
