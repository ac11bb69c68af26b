"""Tests files of credentials that an operator makes by hand."""

import pytest

from hyperfed import ConfigError
from hyperfed.kube import KubeClient
from hyperfed_services.access.credentials import shared_keys


def test_an_admin_token_of_random_bytes_is_named(tmp_path):
    (tmp_path / "admin.token").write_bytes(b"\xff\x80\x00")
    with pytest.raises(ConfigError, match=r"admin\.token isn't text"):
        shared_keys(tmp_path)


async def test_an_empty_kubeconfig_is_named(tmp_path):
    (tmp_path / "config").touch()
    with pytest.raises(ConfigError, match="config: it is empty"):
        await KubeClient.open(tmp_path / "config")
