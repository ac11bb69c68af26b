"""Tests what `pack` puts into a bundle, what it leaves out, and what it refuses."""

import json
import os
import random
import shutil
import subprocess

import pytest
from cryptography.hazmat.primitives import serialization as keys
from cryptography.hazmat.primitives.asymmetric import ec

from hyperfed import InvalidError
from hyperfed.bundles import packing, scanning
from hyperfed.bundles.packing import pack
from hyperfed_services.bundles.archive_check import ArchiveCheck
from tests.sdk.bundles.folders import archive_of, fill, packed

LONG = "/".join(["n" * 200] * 3)
ODD = [
    "-rf",
    "a b",
    "new\nline",
    "é",
    os.fsdecode(b"\xff\xfe"),
    "back\\slash",
    "a.b",
    "x" * 100,
    LONG,
]


def content(folder):
    def describe(path):
        if path.is_symlink():
            return str(path.readlink())
        return "folder" if path.is_dir() else (path.read_bytes(), os.access(path, os.X_OK))

    return {path.relative_to(folder): describe(path) for path in folder.rglob("*")}


@pytest.mark.parametrize("tar", [["tar"], ["busybox", "tar"]], ids=" ".join)
def test_tar_unpacks_the_folder_as_it_was(tmp_path, tar):
    if not shutil.which(tar[0]):
        pytest.skip(f"{tar[0]} is not on PATH")
    mixed = random.Random(0).randbytes(600_000) + b"text " * 300_000
    files = {name: name.encode(errors="replace") for name in ODD}
    code = fill(tmp_path / "code", files | {"a/run.sh": "", "a/empty/": "", "weights": mixed})
    (code / "a/run.sh").chmod(0o700)
    for name, target in {"a/up": "../weights", "here": ".", "far": LONG, "dangling": "no"}.items():
        (code / name).symlink_to(target)
    with pack(code) as bundle:
        archive = archive_of(bundle)
        assert (bundle.files, bundle.left_out) == (len(ODD) + 2, ())
    check = ArchiveCheck()
    for start in range(0, len(archive), 333):
        check.feed(archive[start : start + 333])
    check.finish()
    out = fill(tmp_path / "out", {})
    done = subprocess.run([*tar, "xz"], input=archive, cwd=out, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert content(out) == content(code)


def test_only_the_content_decides_the_hash(tmp_path):
    first, second = (
        fill(tmp_path / "1", {"a": "1", "b": "2"}),
        fill(tmp_path / "2", {"b": "2", "a": "1"}),
    )
    os.utime(second / "a", (5, 5))
    (second / "b").chmod(0o600)

    def digest(folder):
        with pack(folder) as bundle:
            return bundle.digest

    assert digest(first) == digest(second)
    (second / "b").chmod(0o700)
    assert digest(first) != digest(second)


def test_links_that_leave_and_special_files_are_listed_and_other_links_are_made_plain(tmp_path):
    code = fill(tmp_path / "code", {"a/f": "1"})
    outside = {"abs": tmp_path, "up": "..", "sly": "a/top/..", "via\x1b": "up/other"}
    inside = {"a/top": "..", "whole": code / "a/f", "round": "../code/a/f", "bent": "a/top/a/../a"}
    for name, target in (outside | inside).items():
        (code / name).symlink_to(target)
    os.mkfifo(code / "pipe")
    with pack(code) as bundle:
        subprocess.run(
            ["tar", "xz"], input=archive_of(bundle), cwd=fill(tmp_path / "out", {}), check=True
        )
    links = dict.fromkeys(("abs", "up", "sly", r"via\x1b"), "a link that leaves the folder")
    assert dict(bundle.left_out) == links | {"pipe": "a socket, pipe or device"}
    targets = [str((tmp_path / "out" / name).readlink()) for name in inside]
    assert targets == ["..", "a/f", "a/f", "a"]


def test_nothing_brings_back_what_is_private(tmp_path):
    key = ec.generate_private_key(ec.SECP256R1())

    def pem(form, encryption=None):
        return key.private_bytes(
            keys.Encoding.PEM, form, encryption or keys.NoEncryption()
        ).decode()

    plain, forms = pem(keys.PrivateFormat.PKCS8), keys.PrivateFormat
    private = {
        **dict.fromkeys((".env", "a/.env.local", "prod.env", ".envrc", "id_rsa", "TLS.KEY"), ""),
        "deploy": pem(forms.OpenSSH),
        "locked.txt": "bag\n" + pem(forms.TraditionalOpenSSL, keys.BestAvailableEncryption(b"x")),
        "chain.pem": "-----BEGIN CERTIFICATE-----\n" + plain.replace("\n", "\r\n"),
        "values.yaml": "key: |\n  " + plain.replace("\n", "\n  "),
        "notebook.ipynb": json.dumps({"source": plain.splitlines(keepends=True)}, indent=1),
        "account.json": json.dumps({"type": "service_account", "private_key": "x"}),
        "putty": "PuTTY-User-Key-File-3: ssh-ed25519\n",
    }
    folders = {".git": "HEAD", "sub/.ssh": "config", "env": "pyvenv.cfg", "conda": "conda-meta/x"}
    harmless = {
        ".hyperfedignore": "!*\n!.env\n!deploy",
        ".env.example": "",
        "env.py": "",
        "id_rsa.pub": "",
        "ca.pem": "-----BEGIN CERTIFICATE-----\n",
        "parse.py": f'if line == "{plain.splitlines()[0]}":\n    pass\n',
    }
    within = {f"{folder}/{file}": "" for folder, file in folders.items()}
    files, left_out = packed(fill(tmp_path, private | within | harmless))
    assert files.keys() == harmless.keys()
    assert left_out.keys() == private.keys() | folders.keys()


def test_a_large_folder_is_refused_unread_with_its_largest_files(tmp_path, monkeypatch):
    fill(tmp_path, {"train.py": "1", "data/set.bin": "", "model.pt": ""})
    os.truncate(tmp_path / "data/set.bin", 50 << 30)
    os.truncate(tmp_path / "model.pt", 300 << 20)
    monkeypatch.setattr(packing, "_write", pytest.fail)
    with pytest.raises(
        InvalidError, match=r"200 MiB.*\n +50.0 GiB  data/set.bin\n +300.0 MiB  model.pt"
    ):
        pack(tmp_path)


def test_too_many_files_are_refused_with_their_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(scanning, "MAX_ENTRIES", 5)
    with pytest.raises(InvalidError, match=r"more than 5 files.*\n +5  images/"):
        pack(fill(tmp_path, {f"images/{n}": "" for n in range(9)}))
    with pytest.raises(InvalidError, match="is not a folder"):
        pack(tmp_path / "images/0")


def test_an_empty_path_is_not_the_current_folder():
    with pytest.raises(InvalidError, match="names no folder"):
        pack("")


def changing(monkeypatch, change):
    """Calls `change` whenever the beginning of a file has been read."""
    monkeypatch.setattr(packing, "reason_by_content", lambda *_: change() and "")


def test_a_file_that_changes_goes_in_a_state_that_it_had(tmp_path, monkeypatch):
    log = fill(tmp_path, {"log": b"a" * (2 << 20), "temporary": ""}) / "log"

    def grow():
        (tmp_path / "temporary").unlink(missing_ok=True)
        os.truncate(log, log.stat().st_size + 1)

    changing(monkeypatch, grow)
    assert packed(tmp_path)[0] == {"log": b"a" * (2 << 20)}
    changing(monkeypatch, lambda: log.stat().st_size > 1 and log.write_text("b"))
    assert packed(tmp_path)[0] == {"log": b"b"}
    log.write_text("0123456789")
    changing(
        monkeypatch,
        lambda: os.truncate(log, log.stat().st_size - 1) or os.utime(log, (0, log.stat().st_size)),
    )
    with pytest.raises(InvalidError, match="log keeps changing"):
        pack(tmp_path)
