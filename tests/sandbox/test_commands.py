"""Tests pods whose commands run as local processes, behind a real API server."""

from contextlib import closing

import psutil
import pytest

from hyperfed.fleet import Fleet
from hyperfed_sandbox import Sandbox
from hyperfed_sandbox.members import local_members
from tests.e2e.builders import nodes
from tests.e2e.member import Member
from tests.support import until

pytestmark = pytest.mark.long
ESCAPING = "setsid sleep 600 & echo $!; "


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands")
    fleet = Fleet.model_validate({"clusters": [{"name": "a", "nodes": [nodes(1)]}]})
    with local_members(folder, fleet, run_commands=True):
        yield Sandbox(folder)


@pytest.fixture
def member(box, tmp_path):
    with closing(Member("a", box.kubeconfig("a"), tmp_path)) as opened:
        yield opened
        opened.clear()


def shell(script, name="main", **fields):
    return {"name": name, "image": "none", "command": ["sh", "-c", script], **fields}


def start(member, container, **spec):
    spec = {"nodeName": "a-0", "restartPolicy": "Never", "containers": [container], **spec}
    member.create({"kind": "Pod", "metadata": {"name": "p"}, "spec": spec})


def status(member):
    return until(lambda: member.get("Pod", "p")["status"].get("containerStatuses"))[0]


def exit_code(member):
    return until(lambda: status(member)["state"].get("terminated"))["exitCode"]


def escaped(member):
    status(member)
    return int(until(lambda: member.kubectl("logs", "p")).split()[0])


def test_it_has_its_environment_output_and_exit_code(member):
    main = shell('cat made; echo "$WORD $HOSTNAME" >&2; exit 3')
    main["env"] = [{"name": "WORD", "value": "hello"}]
    start(member, main, initContainers=[shell("echo first > made", "prepare")])
    assert exit_code(member) == 3
    assert member.kubectl("logs", "p") == "first\nhello p\n"


def test_a_missing_program_fails_and_says_so(member):
    start(member, {"name": "main", "image": "none", "command": ["no-such-program"]})
    assert exit_code(member) == 128
    assert "can't run no-such-program" in (log := member.kubectl("logs", "p"))
    assert "the PATH that `hyperfed sandbox up` had" in log


def test_it_is_restarted_by_its_policy(member):
    script = "test -e $(MARK) || { touch $(MARK); exit 1; }"
    mark = {"name": "MARK", "value": str(member.kubeconfig.with_name("mark"))}
    start(member, shell(script, env=[mark]), restartPolicy="OnFailure")
    assert (exit_code(member), status(member)["restartCount"]) == (0, 1)


def test_what_it_started_ends_with_it(member):
    start(member, shell(ESCAPING))
    assert exit_code(member) == 0
    assert not psutil.pid_exists(escaped(member))


@pytest.mark.parametrize("trap", ["", "trap '' TERM; "])
def test_deleting_the_pod_ends_its_processes(member, trap):
    start(member, shell(f"{trap}{ESCAPING}wait"), terminationGracePeriodSeconds=1 if trap else 600)
    pid = escaped(member)
    member.delete("Pod", "p")
    until(lambda: not member.get("Pod", "p"))
    assert not psutil.pid_exists(pid)


def test_processes_end_with_the_sandbox(box, member):
    start(member, shell(f"{ESCAPING}wait"))
    pid = escaped(member)
    box.kill("standin")
    until(lambda: not psutil.pid_exists(pid))
    box.start("standin")
    assert exit_code(member) == 137
