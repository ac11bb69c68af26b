"""Tests an agent with its chart's default rights, which cover none of the cluster's Secrets."""

import pytest

from hyperfed.allowance import Allowance
from tests.agent.objects import CREATE, Work, dependency

pytestmark = pytest.mark.usefixtures("documented_rights")


@pytest.fixture
def secret_namespaces():
    return []


async def test_a_named_namespace_that_is_gone_stops_no_other_job(rig, namespace):
    login = dependency("Secret", "login", "default")
    plain, needy = Work("plain", namespace=namespace, gpus=0), Work("needy", needs=[login])
    stream = await rig.start(allowance=Allowance(secret_namespaces=("gone", "default")))
    stream.orders(plain.order(CREATE), needy.order(CREATE), dependencies=[login])
    await stream.until(plain, "PRESENT")
    assert 'secrets "login" is forbidden' in (await stream.until(needy, "REJECTED")).message
    assert not stream.member.trouble
