"""Whatever it is given, `check` refuses it or returns an object that later code can trust."""

import contextlib
import copy
from pathlib import Path

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hyperfed import pods, registry
from hyperfed.errors import InvalidError
from hyperfed.kinds.hyperjob.splitting import split_of
from hyperfed.kinds.workload import read_workload
from hyperfed.manifests import check, check_json, load
from hyperfed.manifests.validation.annotations import read_options
from tests.sdk.manifests.kinds import definition, one_of_each

EVERYTHING = Path(__file__).with_name("everything.yaml")
OBJECTS = load([EVERYTHING]).objects
FLOW = load([EVERYTHING.parent.parent / "flows" / "everything.yaml"]).objects
DEFINITIONS = [definition(generation=kind) for kind in registry.DEFINITIONS]
SAMPLES = [*OBJECTS, *FLOW, *one_of_each(), *DEFINITIONS]
ODD = [None, True, 0, -1, 2**40, 0.5, "", "x", "A b", [], [None], ["x"], [{}], {}, {"x": 1}]


def places(value, path=()):
    children = value.items() if isinstance(value, dict) else ()
    for step, child in enumerate(value) if isinstance(value, list) else children:
        yield (*path, step), child
        yield from places(child, (*path, step))


def replaced(obj, path, value):
    parent = result = orjson.loads(orjson.dumps(obj))
    for step in path[:-1]:
        parent = parent[step]
    parent[path[-1]] = value
    return result


def assert_refused_or_trustworthy(obj):
    before = copy.deepcopy(obj)
    try:
        result, _ = check(obj)
    except InvalidError:
        result = None
    assert obj == before
    if result is None:
        return
    assert check_json(orjson.dumps(result))[0] == result
    if (kind := registry.kind_of(result)).workload:
        read_options(result["metadata"].get("annotations"))
        assert read_workload(result | {"metadata": {"name": "x"} | result["metadata"]}).groups
    if kind in (registry.HYPERJOB, registry.VCJOB):
        for group in result["spec"].get("replicatedJobs") or [{"templateSpec": result["spec"]}]:
            split_of(group)
            for task in group["templateSpec"]["tasks"]:
                assert pods.pod_requests(task["template"]["spec"])["pods"] >= 1000
                pods.NodeRules.of(task["template"]["spec"]).selects("node", {"generation": "3"})


def test_the_sample_has_every_kind():
    assert set(map(registry.kind_of, SAMPLES)) == set(registry.KINDS)


@pytest.mark.long
@pytest.mark.parametrize("obj", SAMPLES, ids=lambda obj: obj["kind"])
def test_every_field_with_every_odd_value(obj):
    for path, _ in places(obj):
        for value in ODD:
            assert_refused_or_trustworthy(replaced(obj, path, value))


ALL_PLACES = [place for obj in OBJECTS for place in places(obj)]
KEYS = st.sampled_from(sorted({p[-1] for p, _ in ALL_PLACES if isinstance(p[-1], str)}))
VALUES = st.recursive(
    st.sampled_from([value for _, value in ALL_PLACES] + ODD)
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats(allow_nan=False)
    | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(KEYS | st.text(max_size=4), inner, max_size=3)
    ),
    max_leaves=5,
)


@settings(max_examples=500, deadline=None, derandomize=True)
@given(st.data())
@pytest.mark.variant
def test_several_mutations_at_once(data):
    obj = data.draw(st.sampled_from(OBJECTS + OBJECTS[:2] * 5))
    for _ in range(data.draw(st.integers(1, 3))):
        path, old = data.draw(st.sampled_from(list(places(obj))))
        if isinstance(old, dict) and data.draw(st.booleans()):
            path = (*path, data.draw(KEYS))
        obj = replaced(obj, path, data.draw(VALUES))
    assert_refused_or_trustworthy(obj)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.binary(max_size=40) | VALUES.map(orjson.dumps))
def test_bytes_that_are_no_manifest_are_refused(data):
    with pytest.raises(InvalidError):
        check_json(data)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.data())
def test_damaged_files_load_or_are_refused(tmp_path_factory, data):
    text = data.draw(st.sampled_from([EVERYTHING.read_bytes(), orjson.dumps(OBJECTS[0])]))
    start = data.draw(st.integers(0, len(text)))
    junk = data.draw(st.binary(max_size=3) | st.text("[]{}:,&*!|>'\"%\n\t-?<\\ ").map(str.encode))
    path = tmp_path_factory.getbasetemp() / "damaged.yaml"
    path.write_bytes(text[:start] + junk + text[start + data.draw(st.integers(0, 30)) :])
    with contextlib.suppress(InvalidError):
        assert all(check(obj)[0] == obj for obj in load([path]).objects)
