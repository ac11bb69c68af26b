import stat
import sys

import pytest

from hyperfed import ConfigError
from hyperfed.config import ClientConfig, find_config


def test_a_config_reads_back_and_keeps_its_token_private(tmp_path):
    config = ClientConfig(("a:1", "b:2"), "0123-secret", "PEM\nlines\n")
    config.save(tmp_path / "config.yaml")
    assert ClientConfig.load(tmp_path / "config.yaml") == config
    assert stat.S_IMODE((tmp_path / "config.yaml").stat().st_mode) == 0o600
    assert "secret" not in repr(config)


@pytest.mark.skipif(sys.platform != "linux", reason="the folders are set as on Linux")
def test_the_order_of_looking(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.delenv("HYPERFED_CONFIG", raising=False)

    def saved(place):
        config = ClientConfig(("hub:7443",), token=place)
        config.save(tmp_path / place)
        return config

    with pytest.raises(ConfigError, match="no hub is configured"):
        find_config()
    assert saved("state/hyperfed/sandbox/config.yaml") == find_config()
    assert saved("config/hyperfed/config.yaml") == find_config()
    monkeypatch.setenv("HYPERFED_CONFIG", str(tmp_path / "variable"))
    assert saved("variable") == find_config()
    assert saved("given") == find_config(tmp_path / "given")
    with pytest.raises(ConfigError, match="can't read"):
        find_config(tmp_path / "missing")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "names no hubs"),
        ("token: 'hunter2", "not valid YAML"),
        ("hubs: [a]\ntoken: 2024-13-45", "not valid YAML"),
        ("hubs: a:1", "hubs must be a list"),
        ("hubs: [{a: 1}]", "HOST:PORT"),
        ("hubs: ['https://a:1']", "HOST:PORT"),
        ("hubs: [a]\ntokn: hunter2", "unknown setting tokn"),
        ("hubs: [a]\ninsecurePlaintext: 'false'", "must be a bool"),
        ("hubs: [a]\ntoken: hunter2é", "characters"),
    ],
)
def test_a_bad_file_is_named_and_not_quoted(tmp_path, text, words):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(ConfigError, match=f"config.yaml.*{words}") as caught:
        ClientConfig.load(tmp_path / "config.yaml")
    assert "hunter2" not in str(caught.value)
