"""Tests finding programs. conda-forge is replaced by a channel in a folder."""

import hashlib
import io
import json
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import rattler

from hyperfed.errors import HyperfedError
from hyperfed_services.runtime.programs import find_programs


def publish(channel, programs):
    """Make `channel` hold one package, etcd, with these programs."""
    subdir = str(rattler.Subdir.current())
    index = {"name": "etcd", "version": "3.5.0", "build": "0", "build_number": 0, "subdir": subdir}
    paths = [{"_path": f"bin/{name}", "path_type": "hardlink"} for name in programs]
    files = {
        "info/index.json": json.dumps(index),
        "info/paths.json": json.dumps({"paths_version": 1, "paths": paths}),
        **{f"bin/{name}": "#!/bin/sh\n" for name in programs},
    }
    archive = channel / subdir / "etcd-3.5.0-0.tar.bz2"
    archive.parent.mkdir(parents=True)
    with tarfile.open(archive, "w:bz2") as tar:
        for name, text in files.items():
            info = tarfile.TarInfo(name)
            info.size, info.mode = len(text), 0o755
            tar.addfile(info, io.BytesIO(text.encode()))
    record = index | {"sha256": hashlib.sha256(archive.read_bytes()).hexdigest()}
    (channel / subdir / "repodata.json").write_text(
        json.dumps({"packages": {archive.name: record}})
    )
    (channel / "noarch").mkdir()
    (channel / "noarch" / "repodata.json").write_text('{"packages": {}}')
    return archive


@pytest.fixture
def channel(tmp_path, monkeypatch):
    folder, solve = tmp_path / "channel", rattler.solve
    monkeypatch.setattr(rattler, "solve", lambda _, *a, **k: solve([folder.as_uri()], *a, **k))
    for variable in ("PATH", "HYPERFED_BIN", "HYPERFED_CACHE"):
        (tmp_path / variable).mkdir()
        monkeypatch.setenv(variable, str(tmp_path / variable))
    return folder


def test_hyperfed_bin_comes_before_path_and_nothing_is_fetched(channel, tmp_path):
    for path in ("PATH/etcd", "PATH/buf", "HYPERFED_BIN/etcd"):
        (tmp_path / path).touch(0o755)
    found = find_programs("etcd", "buf")
    assert found == {"etcd": tmp_path / "HYPERFED_BIN/etcd", "buf": tmp_path / "PATH/buf"}
    assert not list((tmp_path / "HYPERFED_CACHE").iterdir())


def test_callers_at_the_same_time_share_one_download(channel, capsys):
    publish(channel, ["etcd", "etcdctl"])
    with ThreadPoolExecutor() as pool:
        found = list(pool.map(find_programs, ["etcd", "etcdctl", "etcd"]))
    assert all(path.is_file() for paths in found for path in paths.values())
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("Downloading etcd")) == ("", 1)


def test_a_cached_program_needs_no_channel(channel, monkeypatch):
    publish(channel, ["etcd"])
    found = find_programs("etcd")
    monkeypatch.delattr(rattler, "solve")
    assert find_programs("etcd") == found


def test_an_install_that_was_cut_off_is_done_again(channel, tmp_path):
    publish(channel, ["etcd"])
    program = tmp_path / "HYPERFED_CACHE/programs/etcd-3/bin/etcd"
    program.parent.mkdir(parents=True)
    program.write_text("half")
    assert find_programs("etcd") == {"etcd": program}
    assert program.read_text() == "#!/bin/sh\n"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("buf", r"(?s)conda-forge has no buf 1 for .*HYPERFED_BIN"),
        ("etcdctl", "etcd has no etcdctl"),
        ("emacs", "not one of etcd"),
    ],
)
def test_what_cannot_be_had_is_named(channel, name, message):
    publish(channel, ["etcd"])
    with pytest.raises(HyperfedError, match=message):
        find_programs(name)


def test_a_failed_download_says_what_to_do(channel):
    publish(channel, ["etcd"]).unlink()
    with pytest.raises(HyperfedError, match=r"(?s)download from conda-forge failed.*on PATH"):
        find_programs("etcd")
