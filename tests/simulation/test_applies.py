"""A large apply is whole or absent under every fault, and the simulation notices when it isn't."""

from collections import Counter
from dataclasses import replace

import pytest

from hyperfed_services.access.audit import AuditLog
from hyperfed_services.maintenance import backup
from hyperfed_services.store import batches
from hyperfed_services.store.batches import Batches
from hyperfed_services.store.etcd import Etcd
from hyperfed_services.store.staging import Staging
from tests.simulation.applies.oracle import CLEARED, KEPT, LOGGED, WHOLE
from tests.simulation.applies.world import FAULTS, FULL, SMALL, every_fault, simulate
from tests.simulation.timeline import Violation


def tally_of(seeds, size=SMALL):
    tally = Counter()
    for seed in seeds:
        result = simulate(seed, size)
        if result.error:
            pytest.fail(result.story(), pytrace=False)
        tally += result.tally
    return tally


@pytest.mark.long
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("fault", "step"), [("crash after the write", 1), ("full during the write", 3)]
)
def test_an_apply_of_2000_objects_is_whole_or_absent(fault, step):
    tally = tally_of(every_fault(FULL)[FAULTS.index(fault) :: step * len(FAULTS)], FULL)
    assert tally[f"fault: {fault}"] == FULL.writes // step
    assert {name.rpartition(" ")[2] for name in tally if "apply" in name} == {"whole", "absent"}


def test_an_apply_is_whole_or_absent_after_any_fault_at_any_write():
    tally = tally_of(every_fault())
    outcomes = [
        *(f"{answer}, and absent" for answer in ("no answer", "unknown", "refused")),
        *(f"{answer}, and whole" for answer in ("no answer", "done")),
    ]
    wanted = [*(f"fault: {f}" for f in FAULTS), *(f"apply: {outcome}" for outcome in outcomes)]
    assert [name for name in [*wanted, "user: delete while full"] if not tally[name]] == []


@pytest.mark.long
def test_a_deletion_is_whole_or_absent_too():
    first = len(every_fault())
    tally = tally_of(range(first, 2 * first, 2))
    assert tally["deletion: no answer, and whole"]
    assert tally["deletion: no answer, and absent"]


def test_an_etcd_at_its_quota_gets_room_before_any_write_has_raised_the_alarm():
    tally = tally_of([989])
    assert tally["fault: full, and crash"] == tally["deletion: no answer, and whole"] == 1


def test_the_faults_reach_the_last_write():
    beyond = SMALL._replace(writes=SMALL.writes + 1)
    assert "has no write" in str(simulate(every_fault(beyond)[-1], beyond).error)


def parts_go_to_their_own_keys(monkeypatch):
    monkeypatch.setattr(batches, "staged_key", lambda id_, key="": key)


def a_commit_shows_nothing_until_it_has_moved(monkeypatch):
    resolve = Staging.resolve

    def only_own_keys(staging, latest, values):
        resolve(staging, latest, values)
        return latest, values

    monkeypatch.setattr(Staging, "resolve", only_own_keys)


def a_backup_reads_only_own_keys(monkeypatch):
    async def own_keys(etcd, prefix, revision):
        async for entries, _ in etcd.pages(prefix, revision):
            yield entries

    monkeypatch.setattr(backup, "snapshot", own_keys)


def a_batch_that_was_given_up_can_commit(monkeypatch):
    commit = Etcd.commit

    def unfenced(etcd, txn):
        expect = {key: at for key, at in txn.expect.items() if not key.endswith("/open")}
        return commit(etcd, replace(txn, expect=expect))

    monkeypatch.setattr(Etcd, "commit", unfenced)


def other_writes_do_not_wait(monkeypatch):
    monkeypatch.setattr(Batches, "outside", lambda self, txn: self._etcd.commit(txn))


def nobody_clears_what_is_left(monkeypatch):
    monkeypatch.setattr(Batches, "_is_left", lambda self, id_, batch, now: False)


def a_refusal_for_space_is_believed(monkeypatch):
    async def never(etcd, txn):
        return 0

    monkeypatch.setattr(Etcd, "_written_at", never)


def the_line_follows_the_write(monkeypatch):
    async def silent(audit, actions):
        pass

    monkeypatch.setattr(AuditLog, "announce", silent)


# The search begins at `first`, which only saves time.
@pytest.mark.parametrize(
    ("sabotage", "promise", "first"),
    [
        (parts_go_to_their_own_keys, WHOLE, 0),
        (a_commit_shows_nothing_until_it_has_moved, WHOLE, 0),
        (a_backup_reads_only_own_keys, WHOLE, 45),
        (a_batch_that_was_given_up_can_commit, WHOLE, 13),
        (other_writes_do_not_wait, WHOLE, 36),
        (nobody_clears_what_is_left, CLEARED, 0),
        (a_refusal_for_space_is_believed, KEPT, 43),
        (the_line_follows_the_write, LOGGED, 0),
    ],
)
def test_a_broken_guard_is_caught(monkeypatch, sabotage, promise, first):
    sabotage(monkeypatch)
    results = map(simulate, range(first, first + 100))
    failures = (result for result in results if isinstance(result.error, Violation))
    caught = next((result for result in failures if result.error.promise == promise), None)
    assert caught
    assert f"make simulate APPLY={caught.seed}" in caught.story()
    monkeypatch.undo()
    assert simulate(caught.seed).error is None
