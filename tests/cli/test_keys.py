"""Tests `hyperfed pki`."""

import pytest


def test_init_keeps_what_exists_and_rotate_adds_a_line(offline, tmp_path):
    def files():
        return {path.name: path.read_text() for path in (tmp_path / "pki").iterdir()}

    offline("pki init pki --etcd-host etcd")
    before = files()
    offline("pki init pki --etcd-host etcd")
    assert files() == before
    assert "used in 5m" in offline("pki rotate pki").out
    assert "from now on" in offline("pki rotate pki --after 0").out
    after = files()
    assert len(after.pop("store.keys").splitlines()) == 2
    assert after == before


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("pki init", 2, "either a folder or --secret"),
        ("pki init pki --secret a/b", 2, "either a folder or --secret"),
        ("pki init --secret keys", 1, "not NAMESPACE/NAME"),
        ("pki init fleet.yaml", 1, "fleet.yaml"),
        ("pki init pki --etcd-host é", 1, "host name"),
        ("pki rotate nowhere", 1, "no hub's keys"),
        ("pki rotate-admin-token nowhere", 1, "no hub's keys"),
    ],
)
def test_faults(offline, line, status, words):
    assert words in offline(line, status=status).err
