"""Tests what a copy from a pod does with the archives that it may get."""

import io
import tarfile
from types import SimpleNamespace

import pytest

from hyperfed import HyperfedError
from hyperfed.sessions import JobPod
from hyperfed.sessions.copying import copy_from_pod
from hyperfed.v1.session_pb2 import SessionOutput

POD = JobPod("vcjob", "default", "job", "job", "west", "job-0", "main")
FOLDER = {"name": ".", "type": tarfile.DIRTYPE}


def archive(*members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tar:
        for fields in members:
            member = tarfile.TarInfo()
            member.size = 0 if "type" in fields else 2000
            for field, value in fields.items():
                setattr(member, field, value)
            tar.addfile(member, io.BytesIO(b"x" * member.size))
    return file.getvalue()


def copy(data, destination, exit_code=0):
    outputs = iter([SessionOutput(stdout=data)])
    session = SimpleNamespace(outputs=lambda: outputs, exit_code=exit_code, close=lambda: None)
    return copy_from_pod(SimpleNamespace(open=lambda *_: session), POD, "out", str(destination))


def names(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


@pytest.mark.parametrize(
    ("data", "exit_code", "said"),
    [
        (archive(FOLDER, {"name": "a"}, {"name": "../../b"}), 0, "outside the destination"),
        (archive(FOLDER, {"name": "a"})[:2000], 0, "damaged"),
        (archive(FOLDER, {"name": "a"}), 2, "ended with code 2"),
        (archive({"name": "another"}), 0, "sent something else"),
        (archive(FOLDER, {"name": "a/" * (1 << 20)}), 0, "header is too long"),
    ],
    ids=["outside", "cut short", "failed", "another file", "endless header"],
)
def test_a_bad_archive_leaves_nothing(tmp_path, data, exit_code, said):
    with pytest.raises(HyperfedError, match=said):
        copy(data, tmp_path / "to", exit_code)
    assert names(tmp_path) == []


def test_links_and_devices_are_left_out_and_a_hard_link_is_kept(tmp_path):
    data = archive(
        FOLDER,
        {"name": "./up", "type": tarfile.SYMTYPE, "linkname": ".."},
        {"name": "./up/a", "mode": 0o4777},
        {"name": "./b", "type": tarfile.LNKTYPE, "linkname": "./up/a", "mode": 0o4777},
        {"name": "./pipe", "type": tarfile.FIFOTYPE},
    )
    assert copy(data, tmp_path / "to") == ["up", "pipe"]
    assert names(tmp_path) == ["to", "to/b", "to/up", "to/up/a"]
    assert (tmp_path / "to/b").stat().st_mode & 0o7777 == 0o755


def test_a_hard_link_never_becomes_the_symbolic_link_that_it_names(tmp_path):
    (outside := tmp_path / "outside").touch(0o600)
    data = archive(
        FOLDER,
        {"name": "./a"},
        {"name": "./a", "type": tarfile.SYMTYPE, "linkname": str(outside)},
        {"name": "./b"},
        {"name": "./b", "type": tarfile.LNKTYPE, "linkname": "./a", "mode": 0o755},
        {"name": "./c", "type": tarfile.LNKTYPE, "linkname": "./missing"},
    )
    assert copy(data, tmp_path / "to") == ["a", "c"]
    assert (outside.stat().st_mode & 0o777, (tmp_path / "to/b").is_symlink()) == (0o600, False)


def test_a_link_in_the_destination_is_not_followed(tmp_path):
    for name in ("to", "elsewhere"):
        (tmp_path / name).mkdir()
    (tmp_path / "to/link").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(HyperfedError, match="in the way, so nothing was copied"):
        copy(archive(FOLDER, {"name": "a"}, {"name": "link/b"}), tmp_path / "to")
    assert names(tmp_path) == ["elsewhere", "to", "to/link"]
