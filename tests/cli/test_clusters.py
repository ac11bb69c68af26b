"""Tests `hyperfed cluster`."""

import base64
import json
import shlex

import yaml

from hyperfed.transport import JoinToken
from tests.deploy.releases import run
from tests.services.objects import job
from tests.support import until


def test_join_prints_the_command_for_the_agent(cli, hub):
    words = shlex.split(cli("cluster join west").out)
    assert words[:4] == ["hyperfed", "agent", "--hub", hub.address]
    assert JoinToken.decode(words[-1]).ca_pem == hub.config.ca_pem
    assert JoinToken.decode(cli("cluster join west -o token").out) != JoinToken.decode(words[-1])
    assert json.loads(cli("cluster join west --ttl 1h -o json").out)["hubs"] == [hub.address]
    assert cli("get clusters").rows[1][:3] == ["west", "Joining", "-"]
    assert "has not reported yet" in cli("describe cluster west").out
    cli("cluster join West", status=1)


def test_with_an_image_join_prints_a_helm_command(cli, hub):
    program, *words = shlex.split(cli("cluster join west --image registry.example/fed:1").out)
    assert [program, *words[:2]] == ["helm", "upgrade", "--install"]
    # Helm must read the values as they were meant.
    words = [word for word in words[2:] if word != "--reset-then-reuse-values"]
    objects = {obj["kind"]: obj for obj in yaml.safe_load_all(run("helm", "template", *words))}
    [agent] = objects["DaemonSet"]["spec"]["template"]["spec"]["containers"]
    assert (agent["image"], agent["args"][1:3]) == (
        "registry.example/fed:1",
        ["--hub", hub.address],
    )
    token = base64.b64decode(objects["Secret"]["data"]["token"]).decode()
    assert JoinToken.decode(token).ca_pem == hub.config.ca_pem


def test_labels_fields_and_taints(cli, client):
    cli("cluster join west")
    cli("cluster label west a=1 b=2")
    cli("cluster label west a-")
    cli("cluster set west --region us --zone us-1")
    cli("cluster set west --zone", "")
    cli("cluster taint west team=a:NoSchedule spot:NoExecute")
    cli("cluster taint west team=b spot-")
    west = client.get("cluster/west")
    assert west.metadata.labels == {"b": "2"}
    taint = {"key": "team", "value": "b", "effect": "NoSchedule"}
    assert west.spec == {"region": "us", "taints": [taint]}
    assert "team=b:NoSchedule" in cli("get cluster west -o wide").out
    assert "did you mean NoSchedule" in cli("cluster taint west a:noschedule", status=1).err
    assert "there is no cluster east" in cli("cluster cordon east", status=1).err


def test_cordon_drain_and_uncordon(cli, client, member):
    west, east = member("west"), member("east")
    cli("cluster cordon east")
    client.apply(job())
    until(lambda: west.running)
    assert cli("cluster drain west").out == "cluster/west drained\n"
    assert [row[1] for row in cli("get clusters").rows[1:]] == ["Ready,Cordoned", "Ready,Draining"]
    assert (west.running, east.running) == ([], [])
    cli("cluster uncordon east")
    until(lambda: east.running)
    east.close()
    assert "jobs left there: 1" in cli("cluster drain east --timeout 0", status=1).err
