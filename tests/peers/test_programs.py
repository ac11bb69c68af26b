"""A folder that can't serve as PEER_BIN is refused with the cause."""

import pytest

from hyperfed.errors import InvalidError
from tests.peers.programs import CONTROLLERS, SCHEDULER, WEBHOOKS, check, why_not


def test_each_fault_of_the_folder_is_named(tmp_path):
    with pytest.raises(InvalidError, match="set PEER_BIN to a folder with vc-scheduler"):
        check(None)
    with pytest.raises(InvalidError, match="nowhere is not a folder"):
        check(tmp_path / "nowhere")
    (tmp_path / SCHEDULER).touch(0o600)
    with pytest.raises(InvalidError, match=r"lacks vc-controller-manager, vc-webhook-manager\."):
        check(tmp_path)
    for name in (CONTROLLERS, WEBHOOKS):
        (tmp_path / name).touch(0o700)
    with pytest.raises(InvalidError, match="vc-scheduler is not executable"):
        check(tmp_path)
    (tmp_path / SCHEDULER).chmod(0o700)
    check(tmp_path)
    assert why_not("training-operator", tmp_path) == f"{tmp_path} has no training-operator"
