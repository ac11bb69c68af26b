"""Tests what an apply of override policies costs, and that it holds up no other write."""

import asyncio

import pytest

from hyperfed import manifests, registry
from hyperfed_hub.lifecycle import validation
from hyperfed_services.api.writer import ObjectWriter
from hyperfed_services.rpc import RefusedError
from hyperfed_services.runtime.clock import SYSTEM_CLOCK
from tests.hub import builders as b
from tests.services.roaming import quorum  # noqa: F401
from tests.services.store.test_leadership import store  # noqa: F401

# ruff: noqa: F811

JOBS = 20
LABEL = {"labelsOverrider": [{"operator": "add", "value": {"a": "b"}}]}
FAULTY = {"plaintext": [{"operator": "remove", "path": "/spec/tasks/0/template/spec/hostname"}]}


def checked(*objects):
    return [manifests.check(obj)[0] for obj in objects]


@pytest.fixture
async def writer(store):
    writer = ObjectWriter(store, None, SYSTEM_CLOCK)
    jobs = (b.job(f"j{n}") for n in range(JOBS))
    await writer.apply(checked(b.manifest(registry.CLUSTER, "a"), *jobs))
    return writer


@pytest.fixture
def tried(monkeypatch):
    """The name of each workload to which overrides are applied."""
    names, with_rules = [], validation.with_rules
    monkeypatch.setattr(
        validation, "with_rules", lambda w, *rest: names.append(w.name) or with_rules(w, *rest)
    )
    return names


async def test_each_selected_job_is_checked_once_and_no_other(writer, tried):
    names = ["j3", "j3", "j5", "absent"]
    selectors = (b.selecting(name=name) for name in names)
    await writer.apply(
        checked(*(b.override(f"p{n}", selector=s, **LABEL) for n, s in enumerate(selectors)))
    )
    assert tried == ["j3", "j5"]


async def test_another_write_ends_while_a_broad_override_is_checked(writer, tried, monkeypatch):
    other = None

    async def pause():
        nonlocal other
        if tried and not other:
            other = asyncio.create_task(writer.apply(checked(b.job("late"))))
            await other

    monkeypatch.setattr("hyperfed_services.runtime.steps.yield_to_loop", pause)
    async with asyncio.timeout(60):
        await writer.apply(checked(b.override(**LABEL)))
    assert other.done()
    # The job that came meanwhile is checked too, and none of the others twice.
    assert sorted(tried) == sorted(["late", *(f"j{n}" for n in range(JOBS))])


async def test_a_fault_is_charged_to_its_own_policy(writer):
    sound = b.override("sound", **LABEL)
    faulty = b.override("faulty", selector=b.selecting(name="j7"), **FAULTY)
    with pytest.raises(RefusedError) as refusal:
        await writer.apply(checked(sound, faulty))
    [(position, problem)] = refusal.value.indexed
    assert position == 1
    assert "default/j7 in a, OverridePolicy faulty" in problem.message
