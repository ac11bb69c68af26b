"""Tests watches, against a real hub."""

import secrets
from itertools import islice

import orjson
import pytest
from aetcd import rpc

from hyperfed import ExpiredError
from hyperfed.v1 import api_pb2 as pb
from tests.services.objects import config_map, job, names


def take(events, count=1):
    return [f"{event.type} {event.resource.name}" for event in islice(events, count)]


def test_a_watch_begins_with_what_exists(client):
    client.apply(config_map("a"), config_map("b"), config_map("c", namespace="other"))
    events = client.watch("cm")
    assert take(events, 2) == ["ADDED a", "ADDED b"]
    client.apply(config_map("a", "2"))
    assert take(events) == ["MODIFIED a"]
    client.delete("cm/b")
    assert take(events) == ["DELETED b"]


def test_an_object_enters_and_leaves_a_selection(client):
    events = client.watch("cm", selector="team=x")
    client.apply(config_map("other"), config_map("a", labels={"team": "x"}))
    assert take(events) == ["ADDED a"]
    client.apply(config_map("a", labels={"team": "y"}))
    assert take(events) == ["DELETED a"]
    client.apply(config_map("a", labels={"team": "x"}))
    assert take(events) == ["ADDED a"]


def test_a_watch_follows_a_status(client, member):
    client.apply(job("other", gpus=64), job())
    events = client.watch("hj", "llm")
    assert next(events).resource.status.phase == "Pending"
    west = member("west")
    assert next(e for e in events if e.resource.status.phase == "Running").resource.name == "llm"
    west.finish()
    assert next(e for e in events if e.resource.status.conditions).type == "MODIFIED"


def test_resuming_tells_what_was_missed(client):
    client.apply(*map(config_map, ["edited", "gone", "reborn", "same"]))
    version = client.list("cm").resource_version
    client.delete("cm/gone")
    client.delete("cm/reborn")
    client.apply(config_map("edited", "2"), config_map("new"), config_map("reborn"))
    events = client.watch("cm", resource_version=version)
    assert take(events, 5) == [
        "DELETED gone",
        "MODIFIED edited",
        "ADDED new",
        "DELETED reborn",
        "ADDED reborn",
    ]
    client.apply(config_map("zz"))
    assert take(events) == ["ADDED zz"]


def test_resuming_from_the_event_that_added_an_object_tells_of_its_deletion(client):
    client.apply(config_map("brief"))
    added = next(client.watch("cm"))
    client.delete("cm/brief")
    client.apply(config_map("later"))
    events = client.watch("cm", resource_version=added.resource_version)
    assert take(events, 1) == ["DELETED brief"]


def test_a_watch_outlasts_a_restart_of_the_hub(hub, client):
    client.apply(config_map("a"), config_map("b"))
    events = client.watch("cm")
    assert take(events, 2) == ["ADDED a", "ADDED b"]
    hub.start()
    hub.client.delete("cm/a")
    hub.client.apply(config_map("c"))
    assert take(events, 2) == ["DELETED a", "ADDED c"]


@pytest.mark.variant
def test_a_restart_in_the_middle_of_the_first_objects_hides_no_deletion(hub, client):
    # Too much for the buffers on the way, so the hub can't have sent it all.
    client.apply(
        config_map("a"), config_map("b"), *(config_map(f"c{n}", "x" * 10**6) for n in range(30))
    )
    events = client.watch("cm")
    assert take(events, 2) == ["ADDED a", "ADDED b"]
    hub.start()
    hub.client.delete("cm/a")
    hub.client.delete("cm/b")
    [reborn] = hub.client.apply(config_map("b"))
    deleted = list(islice((e.resource for e in events if e.type == "DELETED"), 2))
    assert sorted(names(deleted)) == ["a", "b"]
    assert reborn.metadata.uid not in [resource.metadata.uid for resource in deleted]


def test_a_compacted_or_future_version_has_expired(hub, client):
    client.apply(config_map())
    version = client.list("cm").resource_version
    client.apply(config_map(value="2"))
    hub.compact()
    for lost in (version, "0", str(10**15)):
        with pytest.raises(ExpiredError, match="list again"):
            next(client.watch("cm", resource_version=lost))


def test_listing_again_helps_in_an_etcd_that_others_write_to(hub, client):
    hub.on_etcd("Put", rpc.PutRequest(key=b"someone-else", value=b"1"))
    hub.compact()
    request = pb.WatchRequest(kind="cm", resource_version=client.list("cm").resource_version)
    responses = hub.call("Watch", request)
    assert next(responses).change == pb.CHANGE_BOOKMARK
    responses.cancel()


def test_a_quiet_watch_is_kept_resumable(hub, client):
    responses = hub.call("Watch", pb.WatchRequest(kind="secret"))
    assert next(responses).change == pb.CHANGE_BOOKMARK
    [unrelated] = client.apply(config_map())
    bookmark = next(responses)
    assert bookmark.change == pb.CHANGE_BOOKMARK
    assert int(bookmark.resource_version) >= int(unrelated.metadata.resource_version)
    responses.cancel()


def test_a_watcher_that_does_not_read_delays_nobody_and_skips_states(hub, client):
    stalled, lively = hub.call("Watch", pb.WatchRequest(kind="cm")), client.watch("cm")
    next(stalled)
    filler, edits = secrets.token_hex(8) * 60_000, 60
    for number in range(edits):
        client.apply(config_map(value=f"{number} {filler}"))
        assert next(lively).resource.metadata.generation == number + 1
    generations = []
    while edits not in generations:
        if obj := next(stalled).object:
            generations.append(orjson.loads(obj)["metadata"]["generation"])
    assert len(generations) < edits
    stalled.cancel()


def test_bundles_hold_the_same_responses_and_come_only_on_request(hub, client):
    client.apply(*(config_map(f"c{number:02}", "x" * 10_000) for number in range(20)))

    def until_the_bookmark(**options):
        responses = hub.call("Watch", pb.WatchRequest(kind="cm", **options))
        taken = [next(responses)]
        while taken[-1].change != pb.CHANGE_BOOKMARK:
            taken.append(next(responses))
        responses.cancel()
        return taken

    plain, bundles = until_the_bookmark(), until_the_bookmark(bundled=True)
    assert len(plain) == 21
    assert [len(bundle.earlier) + 1 for bundle in bundles] == [7, 7, 7]
    unpacked = [each for bundle in bundles for each in (*bundle.earlier, bundle)]
    assert [(r.change, r.object) for r in unpacked] == [(r.change, r.object) for r in plain]
