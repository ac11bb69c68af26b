"""`hyperfed cluster`."""

import json
import shlex

from hyperfed.transport import JoinToken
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
