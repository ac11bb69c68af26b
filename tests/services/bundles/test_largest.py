"""Sends the largest bundle up and down. With `-s` it prints what that costs the hub."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from hyperfed.bundles.limits import MAX_CONTENT_BYTES, MIB
from hyperfed.bundles.packing import pack
from hyperfed.v1.gateway_pb2 import FetchBundleRequest, Heartbeat
from tests.sdk.bundles.folders import fill
from tests.services.agents import ScriptedAgent
from tests.services.bundles.archives import using
from tests.services.objects import job
from tests.support import until


def watched(hub, agent, name, work):
    """Returns the most memory that `work` adds to the hub, while heartbeats go back and forth."""
    before, cpu, added, slowest = hub.memory, hub.cpu_seconds, 0, 0
    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(work)
        while not done.done():
            sent = time.monotonic_ns()
            agent.send(heartbeat=Heartbeat(sequence=sent))
            while sent not in agent.echoes[-3:]:
                time.sleep(0.002)
            slowest = max(slowest, time.monotonic_ns() - sent)
            added = max(added, hub.memory - before)
            time.sleep(0.01)
    assert done.result()
    cpu = hub.cpu_seconds - cpu
    print(f"{name}: {added / MIB:.0f} MiB, {cpu:.1f} CPU-s, slowest echo {slowest / 1e6:.0f} ms")
    return added


@pytest.mark.long
def test_the_largest_bundle_passes_through_a_hub_in_little_memory(own_hub, tmp_path):
    hub, noise = own_hub(), os.urandom(MIB)
    code = fill(tmp_path / "code", {str(n): noise for n in range(MAX_CONTENT_BYTES // MIB)})
    west = ScriptedAgent(hub, "west").connect().ready()
    with pack(code) as bundle:
        assert bundle.size > MAX_CONTENT_BYTES
        assert watched(hub, west, "up", lambda: hub.client.upload_bundle(bundle)) < 25 * MIB
    hub.client.apply(using(job(), bundle.digest))
    until(lambda: west.running)

    def download():
        responses = hub.call("FetchBundle", FetchBundleRequest(name=bundle.digest), west.credential)
        return sum(len(response.chunk) for response in responses) == bundle.size

    assert watched(hub, west, "down", download) < 25 * MIB
    west.close()
