"""A restored hub doesn't know which attempts were created with its scheduling gate."""

import pytest

from hyperfed_hub.model.records import Placement
from tests.hub import builders as b
from tests.hub.kinds import KindWorld
from tests.hub.scheduler.test_charging import GROWING, limit


@pytest.mark.parametrize(("job", "task", "pods"), GROWING)
def test_an_adopted_job_gets_the_pods_that_its_queue_pays_for(job, task, pods):
    world = KindWorld(b.queue(gpus=6), job, a=2)
    known = world.placement()
    world.state.set_placement(known.uid, Placement(known.uid, known.namespace, held=True))
    world.show(task, bound=pods, pending=1, gated=1)
    assert any(event.startswith("Adopted") for event in world.events())
    assert (limit(world, task), world.runs()) == (pods + 1, [("job", 1)])
