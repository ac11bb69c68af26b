"""Input at a limit is accepted, and input past one is refused at little cost."""

import json
import subprocess
import sys

import orjson
import pytest

from hyperfed import registry
from hyperfed.errors import InvalidError
from hyperfed.manifests import check, check_json, load
from hyperfed.manifests.parsing.limits import MIB
from tests.sdk.manifests.builders import fault, faults, group, hyperjob, manifest, task, vcjob

# In a process of its own, so that its peak memory and a crash of the parser can be seen.
MEASURE = """
import json, resource, sys, time
from hyperfed.errors import InvalidError
from hyperfed.manifests import load

def peak():
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, getrusage starts from the parent's peak.
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024

before, start = peak(), time.process_time()
try:
    load([sys.argv[1]])
except InvalidError as error:
    print(json.dumps([str(error), time.process_time() - start, peak() - before]))
"""
HEAD = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: a}\n"


def bomb(levels, merge=False):
    lines = ["k0: &k0 {a: b}"]
    for level in range(1, levels):
        aliases = ", ".join([f"*k{level - 1}"] * 9)
        lines.append(
            f"k{level}: &k{level} " + (f"{{<<: [{aliases}]}}" if merge else f"[{aliases}]")
        )
    return "\n".join(lines) + "\n"


OVERSIZED = {
    "alias bomb": ([bomb(30)], "1 MiB"),
    "merge bomb": ([bomb(30, merge=True)], "1 MiB"),
    "many small bombs": ([bomb(6) + "---\n"] * 1000, "64 MiB"),
    "deep flow": (["a: ", "[" * 100_000], "100 levels"),
    "deep block": (["- " * 100_000], "100 levels"),
    "deep json": (['{"a":' * 100_000], "100 levels"),
    "one long scalar": ([HEAD, "data: {a: ", *["x" * MIB] * 60, "}"], "1 MiB"),
    "one long json string": (['{"a": "', *["x" * MIB] * 60, '"}'], "1 MiB"),
    "many entries": ([HEAD, "env:\n", *["- {name: ABC, value: de}\n" * 40_000] * 60], "1 MiB"),
    "many numbers": ([HEAD, "a: [", *["1," * (MIB // 2)] * 60, "]"], "250,000"),
    "many json numbers": (['{"a": [', *["1," * (MIB // 2)] * 60, "1]}"], "250,000"),
    "many empty items": ([HEAD, "items: [", *["{}," * (MIB // 3)] * 60, "]"], "250,000"),
    "huge file": ([f"{HEAD}---\n" * 20_000] * 65, "64 MiB"),
    "a billion replicas": ([json.dumps(hyperjob(group(replicas=10**9)))], "limit of 1,000"),
}


def assert_refused_cheaply(source, expected, stdin=None):
    command = [sys.executable, "-c", MEASURE, source]
    message, seconds, growth = json.loads(subprocess.check_output(command, stdin=stdin))
    assert expected in message
    # Twice the promise, for a busy machine. Reading such a file to its end takes far longer.
    assert seconds < 2
    assert growth < 40 * MIB


@pytest.mark.parametrize(("parts", "expected"), OVERSIZED.values(), ids=OVERSIZED)
@pytest.mark.long
def test_a_file_past_a_limit(tmp_path, parts, expected):
    path = tmp_path / "input.yaml"
    with path.open("w") as file:
        file.writelines(parts)
    assert_refused_cheaply(path, expected)
    path.unlink()


def test_endless_standard_input():
    with subprocess.Popen(["yes", "a: b"], stdout=subprocess.PIPE) as writer:
        assert_refused_cheaply("-", "<stdin>: the file is over the limit", writer.stdout)


def config_map(size, name="demo"):
    obj = check(manifest(registry.CONFIG_MAP, name, data={"a": ""}))[0]
    obj["data"]["a"] = "x" * (size - len(orjson.dumps(obj)))
    return obj


def test_the_size_limit_is_exact_and_for_each_item_of_a_list(tmp_path):
    items = [config_map(MIB, f"c{index}") for index in range(10)]
    path = tmp_path / "list.json"
    path.write_bytes(orjson.dumps({"apiVersion": "v1", "items": items, "kind": "List"}))
    assert load([path]).objects == items
    assert check_json(orjson.dumps(items[0]))[0] == items[0]
    assert "1 MiB" in fault(config_map(MIB + 1))


def test_an_object_that_normalising_takes_past_the_limit():
    assert "1 MiB" in fault(manifest(registry.SECRET, stringData={"a": "x" * (MIB - 1000)}))


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b" " * (MIB + 1), "1 MiB"),
        (b"[" * 5000 + b"]" * 5000, "100 levels"),
        (b"{", "invalid JSON"),
    ],
    ids=["large", "deep", "broken"],
)
def test_untrusted_json(data, expected):
    with pytest.raises(InvalidError, match=expected):
        check_json(data)


def test_the_depth_limit_is_exact():
    def nested(levels):
        return [nested(levels - 1)] if levels else 1

    assert check(manifest(registry.NAMESPACE, status=nested(99)))[0]["kind"] == "Namespace"
    assert "100 levels" in fault(manifest(registry.NAMESPACE, status=nested(100)))


def test_mappings_that_share_or_contain_themselves():
    shared = ["x"]
    for _ in range(50):
        shared = [shared, shared]
    assert "1 MiB" in fault(vcjob(extra=shared))
    looped = vcjob()
    looped["spec"]["self"] = looped
    assert "100 levels" in fault(looped)


def test_children_and_pods():
    assert check(hyperjob(group(task(replicas=100), replicas=1000)))[1] == []
    assert "1,001 children" in fault(hyperjob(group(replicas=1000), group(name="b")))
    assert "101,000 pods" in fault(hyperjob(group(task(replicas=101), replicas=1000)))
    assert "1,000,000,000 pods" in fault(vcjob(task(replicas=10**9)))
    split = {"mode": "auto", "accelerators": 100_001}
    assert "100,001 pods" in fault(hyperjob(group(splitPolicy=split)))


def test_faults_and_warnings_are_capped():
    assert faults(vcjob(*[7] * 500))[100:] == ["stopped after 100 faults"]
    assert len(check(vcjob(task(pod={f"x{i}": 1 for i in range(500)})))[1]) == 101
