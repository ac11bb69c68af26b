"""Wrong usage exits with 2, a failure with 1, and neither prints a traceback."""

import pytest

from hyperfed import __version__
from tests.services.objects import job


@pytest.mark.parametrize(
    "line",
    [
        "frobnicate",
        "apply",
        "get",
        "get hyperjbo",
        "get hj -o xml",
        "get hj a -f a.yaml",
        "get hj/a b",
        "get hj/",
        "get hj a -l x=1",
        "get hj,cm -w",
        "get strays -w",
        "delete hj",
        "delete hj a --all",
        "wait hj/a --for=Completed",
        "wait hj/a --for=condition=Happy",
        "wait cm/a",
        "wait hj/a --timeout=soon",
        "cluster join a --ttl 25h",
        "cluster join a -o xml",
        "cluster label a b",
        "cluster set a",
        "cluster drain a --timeout=-1s",
        "hub --data-dir hub --hold-after=-5s",
        "hub --data-dir hub --etcd-cert a.crt",
        "agent",
        "replay --trace a.csv",
    ],
)
def test_wrong_usage(cli, line):
    result = cli(line, status=2)
    assert result.out == ""
    assert "Error: " in result.err


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("validate -f none.yaml", "none.yaml: can't be read"),
        ("validate -f -", "there is no object"),
        ("plan -f a.yaml --fleet none.yaml", "none.yaml"),
        ("plan -f a.yaml --fleet a.yaml", "a.yaml"),
        ("plan -f a.yaml --fleet .", "."),
        ("replay --trace none.csv --fleet fleet.yaml", "none.csv: No such file"),
        ("replay --trace . --fleet fleet.yaml", "Is a directory"),
        ("apply -f a.yaml", "can't read no-such-config.yaml"),
        ("get hj --config a.yaml", "a.yaml names no hubs"),
        ("--config a.yaml get hj", "a.yaml names no hubs"),
        ("hub --data-dir hub --listen 7443", "not an address"),
        ("hub --data-dir hub --listen=", "not an address"),
        ("hub --data-dir hub --listen 127.0.0.1:99999", "not an address"),
        ("hub --data-dir hub --listen 127.0.0.1:²", "not an address"),
        ("hub --data-dir hub --advertise hüb:1", "not an address"),
        ("hub --data-dir a.yaml", "can't use a.yaml"),
        ("hub --data-dir hub --etcd ,", "names no address"),
        ("hub --data-dir hub --etcd 127.0.0.1", "not an etcd address"),
        ("hub --data-dir hub --etcd https://", "not an etcd address"),
        ("hub --data-dir hub --etcd http://127.0.0.1:0", "needs --insecure-plaintext"),
        ("hub --data-dir hub --etcd https://127.0.0.1:0 --etcd-ca none.crt", "none.crt"),
        ("agent --hub 127.0.0.1:0 --state-dir s --join-token-file none", "none: No such file"),
        ("agent --hub 127.0.0.1:0 --state-dir s --kubeconfig none", ""),
        ("sandbox up --dir box --fleet none.yaml", "none.yaml"),
        ("sandbox kill hub --dir box", "box"),
    ],
)
def test_failures(offline, write, line, words):
    write("a.yaml", job())
    result = offline(line, status=1)
    assert result.out == ""
    assert result.err.startswith("error: ")
    assert words in result.err


def test_version(offline):
    assert offline("--version").out == f"hyperfed {__version__}\n"
